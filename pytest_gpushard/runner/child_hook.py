"""Let the controller ask a test's child process for its stacks.

A copy of this file is the ``sitecustomize`` of each Python that a test starts, so it imports
nothing of ours. It takes itself off ``sys.path``, and hands over to the module that it hides.
"""

import faulthandler
import os
import sys
from os import O_CREAT, O_TRUNC, O_WRONLY, getpid
from os import open as open_descriptor  # By name, so that a test's mocks do not reach it.

STACKS_SIGNAL = 62
"""A real-time signal of Linux. Importing ``signal`` would slow each child's start."""


def answer_into(folder: str) -> None:
    """Have this process write its stacks, on the signal, to the file that is named by its id."""
    try:
        file = open_descriptor(f"{folder}/{getpid()}", O_WRONLY | O_CREAT | O_TRUNC, 0o600)
        faulthandler.register(STACKS_SIGNAL, file)
    except (OSError, RuntimeError):  # The run is over, or this process is in a sandbox.
        pass


def follow_forks(folder: str) -> None:
    """Have each process answer that is forked from this one."""
    os.register_at_fork(after_in_child=lambda: answer_into(folder))


if __name__ == "sitecustomize":
    _folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != _folder]
    answer_into(_folder)
    follow_forks(_folder)
    del sys.modules[__name__]
    __import__(__name__)  # Python expects the ImportError that comes if there is no other.
