"""Decide whether a parent's imports would have been the same in a worker's environment.

Compiled code reads variables where nobody can watch, so every variable counts, with few exceptions.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

WORKER_VARIABLES = ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID")
"""xdist sets these in a worker that is already running, so no parent can have them."""

_READ_LATER = re.compile(
    r"_?GPUSHARD_\w+|PYTEST_\w+"
    r"|\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK|XLA_PYTHON_CLIENT_MEM_FRACTION|CUPY_GPU_MEMORY_LIMIT"
    r"|\w+_CACHE_DIR|CUDA_CACHE_PATH|TORCH_EXTENSIONS_DIR"
    r"|CUBLAS_WORKSPACE_CONFIG|CUDA_MODULE_LOADING|TOKENIZERS_PARALLELISM"
)
"""Compiled code reads these only once it is used. They count if Python code read them earlier."""


def is_as_good(
    environment: Mapping[str, str],
    before: Mapping[str, str],
    after: Mapping[str, str],
    read: Set[str],
) -> bool:
    """Return whether some imports would have been the same in this environment.

    ``before`` and ``after`` are the environment around them, and ``read`` names the variables that
    their Python code asked for. A value that they set themselves is no change: the controller
    passes it on when it has imported the same libraries.
    """
    changed = {name for name, _ in environment.items() ^ before.items()}
    return all(
        environment.get(name) == after.get(name)
        for name in changed
        if name in read or not _READ_LATER.fullmatch(name)
    )


def present_variables() -> dict[str, str]:
    """Return a copy of the environment. Whoever watches ``os.environ`` sees no variable read."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}


def change_variables(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    """Apply the difference between two environments to this process."""
    for name in before.keys() - after.keys():
        os.environb.pop(os.fsencode(name), None)
    for name, value in after.items() - before.items():
        os.environb[os.fsencode(name)] = os.fsencode(value)


class _Listed(str):
    """A variable's name as a listing gives it. Libraries use few of the values in one."""


@contextmanager
def noting_reads(note: Callable[[str], None]) -> Iterator[None]:
    """Call ``note`` with each variable that Python code asks for by name."""
    environ = os.environ
    usual: Any = type(environ)

    # super() would fail in a call that is still running when the class is changed back.
    class Watched(usual):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if not isinstance(name, _Listed):
                note(name)
            return usual.__getitem__(self, name)

        def __iter__(self) -> Iterator[str]:
            return map(_Listed, usual.__iter__(self))

    # The object stays the same, because modules keep references to it.
    environ.__class__ = Watched
    try:
        yield
    finally:
        environ.__class__ = usual
