"""Make the kept caches' variables give way to the suite's own.

They must be set before the first conftest, since it may import a compiler that reads them at once.
Its ``os.environ.setdefault`` would then do nothing, so that method first takes ours back.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from pytest_gpushard.caches import OUR_DEFAULTS
from pytest_gpushard.caches.compilers import COMPILERS
from pytest_gpushard.support.frames import unseen


def give_way_to_setdefault() -> Callable[[], None]:
    """Let ``os.environ.setdefault`` replace our values. Return a function that undoes this."""
    kind: Any = type(os.environ)
    ours, usual = _our_values(), kind.setdefault

    @unseen
    def setdefault(environ: Any, key: Any, value: Any) -> Any:
        if environ is os.environ:
            _take_back(ours, key)
        return usual(environ, key, value)

    kind.setdefault = setdefault
    return lambda: setattr(kind, "setdefault", usual)


def give_way_to_assignments() -> None:
    """Leave to the suite each compiler for which it has assigned a folder."""
    ours = _our_values()
    for compiler in COMPILERS:
        for name in compiler.variables:
            if os.environ.get(name) != ours.get(name):
                _take_back(ours, name)


def _our_values() -> dict[str, str]:
    return dict(json.loads(os.environ.get(OUR_DEFAULTS, "{}")))


def _take_back(ours: dict[str, str], chosen: str) -> None:
    """Unset our value of a variable. If it names a folder, unset all of ours for that compiler."""
    names = [chosen]
    for compiler in COMPILERS:
        if chosen in compiler.variables:
            names = [*compiler.variables, *compiler.switches]
    for name in names:
        if name in ours and os.environ.get(name) == ours[name]:
            del os.environ[name]
