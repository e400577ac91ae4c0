"""Hide the frames of our hooks from the tools that look at a test's stack."""

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

_UNSEEN = "<frozen importlib._bootstrap, for gpushard>"
"""Warnings, pytest's tracebacks and torch.compile all pass over the frames of such a file."""


def unseen(function: _F) -> _F:
    """Hide a function's own frame. The frames of what it calls stay in sight."""
    function.__code__ = function.__code__.replace(co_filename=_UNSEEN)
    return function
