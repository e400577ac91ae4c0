"""What the controller tells the scheduler. Workers are named as xdist names them: ``gw0``."""

from collections.abc import Collection
from typing import NamedTuple

from pytest_gpushard.runner.core.messages import Message
from pytest_gpushard.runner.core.retries import RetryDecision


class Launched(NamedTuple):
    """A process has been started for a slot."""

    worker: str
    slot: int


class Received(NamedTuple):
    """A worker has sent a message."""

    worker: str
    message: Message


class Ready(NamedTuple):
    """xdist has heard that a worker has finished collecting."""

    worker: str


class Begin(NamedTuple):
    """All the first workers have collected, so tests may be handed out."""


class Published(NamedTuple):
    """A ``Publish`` action has been carried out, and this is what finally becomes of the test."""

    worker: str
    decision: RetryDecision


class SessionEnded(NamedTuple):
    """A worker's pytest session has finished, and its last clean-up begins."""

    worker: str


class ProcessEnd(NamedTuple):
    """How a worker's process ended."""

    description: str
    """The end of a sentence about the process, such as ``was killed by SIGSEGV``."""
    is_clean: bool = False
    """It exited with 0, or with the status of its own pytest session."""
    stacks: str = ""


class Crashed(NamedTuple):
    """The connection to a worker is lost before its pytest has finished."""

    worker: str
    end: ProcessEnd
    traceback: str = ""
    """The exception that ended the worker's pytest, if one did."""


class GaveUp(NamedTuple):
    """A worker is ending itself before its first test, as a preloaded module did not suit it."""

    worker: str


class Exited(NamedTuple):
    """The process of a released worker is gone, and its GPU memory is free."""

    worker: str
    end: ProcessEnd | None = None
    """None for a worker that crashed, since ``Crashed`` has told how it ended."""
    was_killed: bool = False
    """It did not exit by itself within ``EXIT_SECONDS``."""


class Tick(NamedTuple):
    """Time has passed, so deadlines must be checked."""

    living: Collection[str]
    """The workers whose process is running, and has not been killed."""
    queued_at: float
    """Every message from before this time has been handled."""


class Stopping(NamedTuple):
    """pytest wants the run to stop early, as after ``--maxfail``."""


Input = (
    Launched
    | Received
    | Ready
    | Begin
    | Published
    | SessionEnded
    | Crashed
    | GaveUp
    | Exited
    | Tick
    | Stopping
)
