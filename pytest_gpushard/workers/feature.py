"""The base of our plugin classes."""

import pytest


class Feature:
    """Some hooks, and the state that they share."""

    def register(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self, f"gpushard-{type(self).__name__}")

    def __dir__(self) -> list[str]:
        """pytest searches each name for a hook and a fixture, which is slow for all of object's."""
        return [name for name in dir(type(self)) if name.startswith("pytest_")]
