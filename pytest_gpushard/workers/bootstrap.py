"""Runs in each new worker before pytest does. execnet sends this source, so it imports little."""

import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def prepare(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    if hasattr(os, "setpgid"):
        # In a group of its own, the worker can be killed along with all that its tests started.
        os.setpgid(0, 0)
    if sys.platform == "linux":
        import ctypes

        # A signal to the controller's group no longer reaches us, so tie our life to it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


if __name__ == "__channelexec__":
    prepare(globals()["channel"].receive())
