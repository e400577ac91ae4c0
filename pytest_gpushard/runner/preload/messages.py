"""What the controller and a warm parent say to each other."""

from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.runner.preload.project import Project


class Refusal(NamedTuple):
    """Why some modules must not be preloaded."""

    modules: Sequence[str]
    reason: str
    """What follows "because", such as "it starts CUDA"."""


class Setup(NamedTuple):
    """The first thing that a parent is told."""

    project: Project
    rewritten: Sequence[str]
    """The packages whose asserts pytest rewrites."""
    plugins: Sequence[str]
    """The modules that every worker needs. They are imported first, and never hidden."""
    import_timeout: float
    controller: int
    """The controller's process id."""


class Import(NamedTuple):
    """Asks for some modules to be preloaded. The answer is ``Imported``."""

    modules: Sequence[str]


class Imported(NamedTuple):
    """The modules are preloaded, except those that are refused."""

    refusals: Sequence[Refusal]
    read: Set[str]
    """The environment variables that the imports so far have asked for."""
    environment: Mapping[str, str]
    """The parent's environment, with what the imports so far have set."""


class Fork(NamedTuple):
    """Asks for a worker. The answer is its supervisor's process id.

    Four file descriptors follow it: the worker's three standard streams, and a pipe that its
    supervisor keeps open.
    """

    statement: str
    """What the worker must run."""
    environment: Mapping[str, str]
    folder: str
    """The working folder."""
    status_file: Path
    refusal_file: Path
    """Where the worker writes a ``Refusal``, if a preloaded module turns out not to suit it."""
