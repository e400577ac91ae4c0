"""Our uses of the private API of Python's import system.

The ``warnings`` module skips the frames of any file with "importlib" and "_bootstrap" in its name.
So this file's name keeps a library's warnings pointing at the line that imported the library.
"""

import builtins
import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import resolve_name
from typing import Any


def surround_imports(around: Callable[[str], AbstractContextManager[object]]) -> Callable[[], None]:
    """Run each import of a module that is not yet loaded inside ``around(name)``.

    Unlike a finder, it sees the import end, and comes before the finders of pytest and others.
    Return a function that undoes this.
    """
    machinery = vars(importlib)["_bootstrap"]
    load = machinery._find_and_load

    # The other parameters differ between releases. Python 3.15 adds one for lazy imports.
    def surrounded(name: str, *arguments: Any, **options: Any) -> Any:
        try:
            with around(name):
                return load(name, *arguments, **options)
        except BaseException as error:
            # Keep this frame out of the user's traceback.
            error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
            raise

    machinery._find_and_load = surrounded
    return lambda: setattr(machinery, "_find_and_load", load)


@contextmanager
def noting_import_statements(note: Callable[[str, Iterable[str]], None]) -> Iterator[None]:
    """Call ``note`` after each import, even of a loaded module, with it and the names taken."""
    real = builtins.__import__

    def noting(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        module = real(name, globals, locals, fromlist, level)
        if level:
            package = globals.get("__package__") or globals["__name__"]
            name = resolve_name("." * level + name, package)
        note(name, fromlist or ())
        return module

    builtins.__import__ = noting
    try:
        yield
    finally:
        if builtins.__import__ is noting:  # A library may have put its own on top.
            builtins.__import__ = real
