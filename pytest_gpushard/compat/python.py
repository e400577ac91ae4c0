"""Our uses of Python's own private API: of imports, ``os.environ`` and shutting down.

The ``warnings`` module skips the frames of any file with "importlib" and "_bootstrap" in its name.
So this file's name keeps a library's warnings pointing at the line that imported the library.
"""

import atexit
import builtins
import importlib
import os
import threading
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

    def surrounded(name: str, import_: Any) -> Any:
        try:
            with around(name):
                return load(name, import_)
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


# A test may put a plain dictionary in the place of either.
_MAPPINGS = [os.environ, os.environb] if os.supports_bytes_environ else [os.environ]


def watch_environ(on_name: Callable[[str], None], on_listing: Callable[[], None]) -> None:
    """Report each variable that is asked for by name, and each walk through all of them."""
    for mapping in _MAPPINGS:
        _watch(mapping, on_name, on_listing)


def _watch(mapping: Any, on_name: Callable[[str], None], on_listing: Callable[[], None]) -> None:
    """Wrap ``encodekey``, which every name passes, and ``decodekey``, which makes a listing.

    A copy asks for the very strings that its listing gave it, which sets it apart.
    """
    encode, decode = mapping.encodekey, mapping.decodekey
    listed: dict[Any, Any] = {}

    def encodekey(name: Any) -> Any:
        encoded = encode(name)
        if len(name) == 1 or listed.get(name) is not name:  # Python shares the shortest strings.
            on_name(name if isinstance(name, str) else name.decode(errors="surrogateescape"))
        return encoded

    def decodekey(encoded: Any) -> Any:
        on_listing()
        name = decode(encoded)
        return listed.setdefault(name, name)

    # torch.compile then calls them as it traces. Tracing into them would break its graph.
    vars(encodekey)["_dynamo_marked_constant"] = vars(decodekey)["_dynamo_marked_constant"] = True
    mapping.encodekey, mapping.decodekey = encodekey, decodekey
    # The last finalisers run when the callers' modules have been emptied.
    atexit.register(vars(mapping).update, encodekey=encode, decodekey=decode)


def run_exit_handlers() -> None:
    """Run what Python would run as it exits, before an ``os._exit``."""
    atexit._run_exitfuncs()


def call_as_shutdown_begins(function: Callable[[], None]) -> None:
    """Call a function before Python waits for other threads, and so before any exit handler."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
