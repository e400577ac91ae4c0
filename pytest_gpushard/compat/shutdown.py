"""Our use of the private API that Python shuts down with."""

import atexit
import threading
from collections.abc import Callable


def run_exit_handlers() -> None:
    """Run what Python would run as it exits, before an ``os._exit``."""
    atexit._run_exitfuncs()


def call_as_shutdown_begins(function: Callable[[], None]) -> None:
    """Call a function before Python waits for other threads, and so before any exit handler."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
