"""Describe a module as units, each with the names that it binds, reads and changes.

A *unit* is a statement of the module without the bodies of its functions, or one such function with
all that is nested in it. Its digest ignores comments, layout and docstrings.

A *chain* is a name with its attributes, such as ``config.WIDTH``. One that starts with ``=`` begins
at the top of the import system, and any other at a global of the unit's module. Among a unit's
loads, one that starts with ``@`` is only imported, one with ``-`` is only emptied, and one with
``?`` only has to exist.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

EVERY_GLOBAL = "*"
"""Among the names that a unit binds or loads, it stands for all of its module's."""
ANY_MODULE = "**"
IMPORTS_BY_NAME, USES_BY_NAME = "**imports", "**uses"
"""They mean ``ANY_MODULE``, unless a record has put the names that were imported in their place."""
ANY_DOCSTRING = "*doc"
A_VALUE = "<expression>"
"""Among a unit's calls, it stands for those of a function that it has only as a value."""
A_MODULE = "<module>"
"""Among a unit's calls, it stands for the import of a module whose name is computed."""
A_RESULT = "<result>"
"""Among a unit's changes, it stands for whatever a call has returned."""
SIGNS = "!^&?~-"
"""One of these may come before a chain."""

Ran = Literal["", "in-tests", "early", "only-early"]
"""*Early* is outside a test, or during an import. With ``early``, tests have run it too."""

Hides = Literal["", "calls", "earlier-calls", "itself", "itself-if-idle"]
"""What a test may depend on without running it.

- ``calls``: all that the unit may call, as it hands functions to a compiler or a cache.
- ``earlier-calls``: what it has called for an earlier test, as it fills a cache of its own.
- ``itself``: its body, as it is compiled or cached.
- ``itself-if-idle``: the same if its code was taken and never run, as its decorator is unknown.
"""

MUTATORS = frozenset(
    {"append", "extend", "insert", "add", "update", "setdefault", "appendleft"}
    | {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}
)


class Unit(NamedTuple):
    """Describes one statement or function. Lists of words are joined by spaces, to load quickly."""

    digest: str
    label: str
    """A function's qualified name, or what a statement is about."""
    binds: str = ""
    loads: str = ""
    calls: str = ""
    """The chains that it calls. A ``!`` comes before one whose effect is all that matters, and a
    ``^`` before a base class, and a ``&`` before a metaclass."""
    changes: str = ""
    """The chains that it assigns to. A ``~`` comes before one whose method of ``MUTATORS`` it
    calls, and a ``?`` before the argument of a call that may change it."""
    methods: str = ""
    """The attributes that it takes of values whose class we do not know."""
    within: str = ""
    """For a function, the digest of its statement. For a test method's, that of its class."""
    made_by: str = ""
    """For an assignment, the chain whose value or result it binds."""
    is_conditional: bool = False
    """It is a statement such as ``try`` or ``if``, which may not bind or import all it names."""
    is_function: bool = False
    is_fixture: bool = False
    hides: Hides = ""
    changes_given: bool = False
    """It changes an argument, or the object whose method it is."""
    hides_given: bool = False
    """It caches or compiles a function that it is given, so a trace may lack any call."""
    ran: Ran = ""
    occasions: str = "0"
    """In hex, a bit for each test file in which it has run. The lowest is for an early run."""
    reads: tuple[str, ...] = ()

    @property
    def ran_early(self) -> bool:
        """Whether it has run outside a test, or during an import."""
        return self.ran in ("early", "only-early")

    @property
    def ran_in_tests(self) -> bool:
        """Whether a test has run it, other than through an import."""
        return self.ran in ("in-tests", "early")


class Module(NamedTuple):
    """Describes one source file."""

    digest: str
    units: tuple[Unit, ...]
    imports: Mapping[str, tuple[str, ...]] = {}
    """By each global that an import binds, what it names. Star imports are under ``*``."""
    docstrings: str = ""
    """A digest of them all."""
    names: tuple[str, ...] = ()
    """What it was imported as."""
    uses: tuple[str, ...] | None = None
    """The files whose globals it names, with "" for any file. It is known only in a record."""
    is_lazy: bool = False
    """A test has imported it, so an error in it would fail only some tests."""


def is_package(path: str) -> bool:
    """Return whether a file stands for its folder."""
    return path.rpartition("/")[2] == "__init__.py"


def dotted(path: str) -> str:
    """Return the name that a file would have if the rootdir were on ``sys.path``."""
    parts = path.removesuffix(".py").split("/")[: -1 if is_package(path) else None]
    return ".".join(["<root>", *(each.replace(".", "_").replace(" ", "_") for each in parts)])
