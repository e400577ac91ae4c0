"""Pass Python's audit events on through one hook, which falls silent as Python exits.

A hook cannot be removed. Python still calls it from the last finalisers, when every module has been
emptied, and an error in it would then fail each ``open`` or ``os.remove``.
"""

import atexit
import sys
from collections.abc import Callable, Iterable
from typing import Any

from pytest_gpushard.support.frames import unseen

Listener = Callable[[str, tuple[Any, ...]], None]

_listeners: dict[str, list[Listener]] = {}


def listen(events: Iterable[str], listener: Listener) -> Callable[[], None]:
    """Call a function with the name and arguments of each such event. Return what ends that."""
    listeners = _listeners  # The hook must not look up a global.

    @unseen  # Or torch.compile would count it among the frames that it compiles.
    def pass_on(event: str, arguments: tuple[Any, ...]) -> None:
        if event in listeners:
            for each in listeners[event]:
                each(event, arguments)

    if not listeners:
        sys.addaudithook(pass_on)
        atexit.register(listeners.clear)
    for event in events:
        listeners.setdefault(event, []).append(listener)

    def stop() -> None:
        for event, each in listeners.items():
            listeners[event] = [other for other in each if other != listener]

    return stop
