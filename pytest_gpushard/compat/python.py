"""Our uses of Python's private API for ``os.environ`` and for shutting down."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import Any

# A test may put a plain dictionary in the place of either.
_MAPPINGS = [os.environ, os.environb] if os.supports_bytes_environ else [os.environ]
_CURRENT_TEST = "PYTEST_CURRENT_TEST"
"""pytest sets it at each step of each test, so it is not reported."""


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
    current_test = encode(_CURRENT_TEST) if mapping is _MAPPINGS[0] else None

    def encodekey(name: Any) -> Any:
        if current_test and name == _CURRENT_TEST:
            return current_test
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
