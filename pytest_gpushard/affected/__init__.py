"""Run only the tests that a change can affect.

``tracer.py`` notes what each test runs and reads, and its ``Trace`` travels in the receipt. The
merge joins the traces with an outline of the source (``outline.py``) into a ``Record``. A later run
compares that with its own checkout and machine (``choice.py``), and follows each difference to the
code that depends on it (``spread.py``).
"""

from collections.abc import Mapping
from typing import NamedTuple

from pytest_gpushard.model import Attachment

TRACING = "GPUSHARD_TRACING"
"""This variable tells a new worker to trace, before it has the run's settings."""

Code = Mapping[str, tuple[int, ...]]
"""By file, the first lines of functions. A statement of the module itself has its line negated."""
WHOLE_MODULE = 0
"""In ``Code``, the line that stands for the import of a module."""

# A *read* is one of the kinds of ``Read`` with its name, or else one of these words.
FILE, VARIABLE, CHILD = "file:", "variable:", "child:"
UNSEEN_CALLS = "unseen-calls"
"""``torch.compile`` has read functions without running them."""
ANY_NAME = "any-name"
"""Code that is in no source file, such as a doctest, may read any global."""
MODULE = "module:"
"""Only in ``Surroundings``: the code has given this name to ``importlib.import_module``."""
INSPECTED = "inspected"
"""Only in ``Surroundings``: something has taken the function's code, as a compiler does."""


class Trace(NamedTuple):
    """Lists what a test, or a fixture that is wider than a function, has run and read."""

    name: str
    """The fixture's name, or else a digest, whose other fields come only with its first use."""
    code: Mapping[str, tuple[int, ...]] = {}
    reads: tuple[str, ...] = ()
    fixtures: tuple[str, ...] = ()
    in_imports: Mapping[str, tuple[int, ...]] = {}
    """What has run during the import of a module. ``code`` is what has run at other times."""


class Surroundings(NamedTuple):
    """Lists what a process has done apart from its tests, since it last said so."""

    modules: Mapping[str, str] = {}
    """The file of each of the project's modules, by name."""
    digests: Mapping[str, str] = {}
    """Of each file whose code has run."""
    early: Mapping[str, tuple[int, ...]] = {}
    """What has run outside any test, as in an import or a hook."""
    unwatched: tuple[str, ...] = ()
    """The files that were imported before tracing began."""
    readers: Mapping[str, Code] = {}
    """For each read, the project's code that was on the stack."""
    everywhere: tuple[str, ...] = ()
    """The reads that may bear on any test."""


TRACES = Attachment("traces", Trace)
"""The last is the test's own."""
SURROUNDINGS = Attachment("surroundings", Surroundings)
UNAFFECTED = Attachment("unaffected_since", str)
"""In an audit, the recorded commit, if ``affected`` would have left the test out."""
