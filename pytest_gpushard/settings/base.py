"""Define how a setting is declared, and how its value is read."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")
D = TypeVar("D")

SWITCH_ENDINGS = {"": True, "=true": True, "=false": False}
"""What may follow a switch's flag in the same word. The next word is never its value."""


class Setting(Generic[T, D]):
    """A descriptor that declares one setting. Reading it gives a ``T``, or the default, a ``D``.

    The attribute's name gives the setting its other names: ``history_runs`` is the key
    ``history-runs``, the flag ``--gpushard-history-runs`` and the variable
    ``GPUSHARD_HISTORY_RUNS``.
    """

    def __init__(
        self,
        parse: Callable[[Any, Path], T],
        default: D,
        metavar: str,
        help: str,
        *,
        repeatable: bool = False,
    ) -> None:
        self.parse = parse
        self.default = default
        self.metavar = metavar
        self.help = help
        self.repeatable = repeatable

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.dest = f"gpushard_{attribute}"
        self.name = attribute.replace("_", "-")
        self.flag = f"--gpushard-{self.name}"
        self.variable = f"GPUSHARD_{attribute.upper()}"

    def __get__(self, settings: SettingsBase, owner: type) -> T | D:
        value: T | D = settings.values.get(self.name, self.default)
        return value

    @property
    def is_switch(self) -> bool:
        """Return whether the setting is true or false, so that its flag needs no value."""
        return isinstance(self.default, bool)

    def arguments(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each form of the flag, with the keywords that declare it to argparse."""
        if self.is_switch:
            # argparse looks a whole word up before it splits that at "=". With an optional value
            # instead, the flag would swallow a path that follows it.
            for ending, value in SWITCH_ENDINGS.items():
                yield self.flag + ending, {"action": "store_const", "const": value}
        else:
            action = "append" if self.repeatable else "store"
            yield self.flag, {"action": action, "metavar": self.metavar}


class SettingsBase:
    """The values that were given, where each came from, and the paths that follow from them."""

    def __init__(
        self,
        root: Path,
        values: Mapping[str, Any] | None = None,
        origins: Mapping[str, str] | None = None,
        configs: tuple[str, ...] = (),
    ) -> None:
        self.root = root
        self.values = values or {}
        self.origins = origins or {}
        self.configs = configs
        """The names under ``[tool.gpushard.configs]``."""
        self.from_store: tuple[Path | None, list[str]] | None = None
        """The copy of the store's timings and the warnings about it, once they are fetched."""
        self.needs_agreement = True
        """Whether other jobs must get the same timings as this one."""
        self._owns_state_dir = "dir" not in self.values or not os.path.exists(self.state_dir)

    @classmethod
    def declared(cls) -> dict[str, Setting[Any, Any]]:
        """Return every setting by name, in the order of declaration."""
        return {each.name: each for each in vars(cls).values() if isinstance(each, Setting)}

    @property
    def state_dir(self) -> Path:
        """Return the folder that holds receipts, downloads and the history."""
        folder: Path = self.values.get("dir", self.root / ".gpushard")
        return folder

    def hide_state_dir(self) -> None:
        """Write a ``.gitignore`` in the state folder, if that folder exists.

        A folder that the user named and that existed before may hold other files, so it is skipped.
        """
        if self._owns_state_dir:
            with suppress(OSError), (self.state_dir / ".gitignore").open("x") as file:
                file.write("*\n")

    @property
    def runs_dir(self) -> Path:
        """Return the folder for receipts."""
        return self.state_dir / "runs"

    @property
    def downloads_dir(self) -> Path:
        """Return the folder for copies of downloaded lists."""
        return self.state_dir / "downloads"

    @property
    def history_path(self) -> Path:
        """Return the path of the history database."""
        return self.state_dir / "history.db"
