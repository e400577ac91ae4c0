"""Define an entry of a disabled list, and find the entries that name a test."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal, NamedTuple

from pytest_gpushard.keys import fold, normalize_key, split_key

Action = Literal["skip", "quarantine"]
MAX_LENGTH = 10_000
_MAX_WILDCARDS = 6
_MAX_CHOICES = 12

PYTORCH_NAME = re.compile(r"(?!\S*::|[^\s\[]*(?:/|\.py\s))(\S+)\s+\((?:[\w.-]*\.)?([\w-]+)\)")
_BARE_NAME = re.compile(r"\w+(?:\[.*\])?", re.DOTALL)
# Finds `.*text` before another `.*`. It matches escapes, sets and comments only to skip them.
_BETWEEN_STARS = re.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\\\]])*\]|\(\?#[^)]*\)|\.\*\??([\w-]*)(?=\.\*)", re.DOTALL
)
# Finds a repeat before a separator, as in `[^-]*-`. It matches other escapes only to skip them.
_REPEAT_THEN_SEPARATOR = re.compile(
    r"(\[(?:\\.|[^\\\[\]])+\]|\\[dws])(?:[*+](?=([-_,:=/]|\\[-.])(?![*?{])))?|\\."
)

ALL_DEVICE_TYPES = ("cpu", "cuda", "hpu", "lazy", "meta", "mps", "xla", "xpu")
"""The device types to assume for tests that were recorded on other machines."""

_DTYPES = frozenset(
    {"bool", "uint8", "int8", "int16", "int32", "int64"}
    | {"bfloat16", "float16", "float32", "float64", "complex32", "complex64", "complex128"}
)


def folded(labels: Iterable[str]) -> frozenset[str]:
    """Return the labels in lower case and without spaces, which is how they are compared."""
    return frozenset(map(fold, labels))


@dataclass(frozen=True)
class Entry:
    """An entry disables one or more tests, and records why, where and until when."""

    test: str
    """A key or a part of one, PyTorch's ``test_x (__main__.Suite)``, or Intel's ``...@regexp``."""
    reason: str = ""
    issue: str = ""
    """A URL, or just a number."""
    platforms: tuple[str, ...] = ()
    """The entry applies where any of these lower-case labels fits, or everywhere if empty."""
    expires: date | None = None
    """The last day on which it applies."""
    action: Action = "skip"
    added: date | None = None
    place: str = field(default="", compare=False)
    """The file and the line or position that it came from, for messages."""

    @property
    def issue_number(self) -> int | None:
        """Return the number in ``issue``, or None if it has none."""
        match = re.search(r"(?:^#?|/issues/)([0-9]{1,12})/?(?:#.*)?$", self.issue)
        return int(match[1]) if match else None


class BadEntry(ValueError):
    """An entry is invalid. The message gives the cause and the fix; the caller adds the place."""


class Target(NamedTuple):
    """A target is an entry's ``test``, split into the parts that the matcher compares."""

    path: str = ""
    """A file or folder. Without one, ``function`` is looked for in every file."""
    function: str = ""
    """``Class::function``, or its start. If empty, every test under ``path`` matches."""
    parameters: str = ""
    """The parameters with their brackets. If empty and there is no pattern, all of them match."""
    pattern: re.Pattern[str] | None = None
    suite: str = ""
    """In PyTorch's form, what the name of the test's class starts with."""


def parse_target(test: str) -> Target:
    """Split an entry's ``test`` into its parts. Raise ``BadEntry`` if it names no test."""
    if len(test) > MAX_LENGTH:
        raise BadEntry(f"it is longer than {MAX_LENGTH:,} characters. Name its function instead")
    if test.endswith("@regexp"):
        return _with_pattern(test)
    if test.endswith(")") and (match := PYTORCH_NAME.fullmatch(test)):
        return _named("", match[1])._replace(suite=match[2])
    if _BARE_NAME.fullmatch(test):
        return _named("", test)
    path, name = split_key(normalize_key(test))
    # Reject prose, and ids that are cut short or followed by other words.
    is_prose = not name and " " in path and not path.endswith((".py", "/"))
    path = path.rstrip("/")
    if path in ("", ".") or is_prose or not path.isprintable() or test.endswith(":"):
        raise _no_test(test)
    if path.endswith(".py") and "[" not in name and " " in name:
        raise _no_test(test)
    if "[" in name and not name.endswith("]"):
        raise _no_test(test)
    return _named(path, name)


def _named(path: str, name: str) -> Target:
    function, bracket, rest = name.partition("[")
    return Target(path, function, bracket + rest)


def _no_test(test: str) -> BadEntry:
    return BadEntry(
        f"{test[:200]!r} names no test. Give a node id, a path or `test_x (module.Class)`, "
        "with nothing after it"
    )


def _with_pattern(test: str) -> Target:
    """Parse Intel's form, ``id[r"PATTERN"]@regexp``, whose pattern matches the parameters."""
    head, opening, rest = test.partition('[r"')
    if not opening or not rest.endswith('"]@regexp') or head.endswith("@regexp"):
        raise BadEntry(f'{test[:200]!r} is malformed. Write it as `id[r"PATTERN"]@regexp`')
    target = parse_target(head)
    if not target.function or target.parameters:
        raise _no_test(test)
    return target._replace(pattern=_compile(rest.removesuffix('"]@regexp')))


def _compile(pattern: str) -> re.Pattern[str]:
    """Compile a pattern, or reject it if matching could take very long: ``re`` has no timeout."""
    try:
        # A project that turns warnings into errors must read the same list as any other.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            re.compile(pattern)  # As written, so that an error gives the right position.
            if not _may_run_away(pattern):
                return re.compile(_BETWEEN_STARS.sub(_at_first_place, pattern))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise BadEntry(f"the pattern {pattern[:200]!r} is invalid ({error}). Correct it") from None
    raise BadEntry(
        f"the pattern {pattern[:200]!r} could take very long to match. Repeat no group, and "
        f"use at most {_MAX_WILDCARDS} repeats and {_MAX_CHOICES} groups or optional parts"
    )


def _may_run_away(pattern: str) -> bool:
    """Return whether a pattern repeats a group, or has too many repeats or choices."""
    pattern = _REPEAT_THEN_SEPARATOR.sub(_without_safe_repeat, pattern)
    # Blank out escapes, sets and the `?` of `(?`, so that only real operators are counted.
    operators = re.sub(r"\\.|\[(?:\\.|[^\\\[\]])+\]|(?<=\()\?", "x", pattern)
    return (
        re.search(r"\)[*+{]", operators) is not None
        or sum(map(operators.count, "*+{")) > _MAX_WILDCARDS
        or sum(map(operators.count, "?(")) > _MAX_CHOICES
    )


def _without_safe_repeat(match: re.Match[str]) -> str:
    """Drop a repeat that cannot cross the separator after it, as in ``[^-]*-``.

    Such a repeat can end in only one place, so it adds no backtracking.
    """
    repeated, separator = match.groups()
    if separator and not re.fullmatch(repeated, separator[-1]):
        return repeated
    return match[0]


def _at_first_place(match: re.Match[str]) -> str:
    """Rewrite ``.*text``, where another ``.*`` follows, to stop at the first ``text``.

    A later occurrence cannot match where the first did not, so trying it only wastes time.
    """
    if (text := match[1]) is None:
        return match[0]
    return f"(?:(?!{text}).)*{text}" if text else ""


@dataclass
class _Rules:
    """These entries all name the same path, class or function."""

    whole: list[Entry] = field(default_factory=list)
    by_parameters: dict[str, list[Entry]] = field(default_factory=dict)
    patterns: list[tuple[re.Pattern[str], Entry]] = field(default_factory=list)

    def add(self, target: Target, entry: Entry) -> None:
        """File the entry under the parameters that it names, if any."""
        if target.pattern:
            self.patterns.append((target.pattern, entry))
        elif target.parameters:
            self.by_parameters.setdefault(target.parameters, []).append(entry)
        else:
            self.whole.append(entry)


class Matcher:
    """A matcher indexes entries by the tests that they name.

    An entry may name a folder, a file, a class, a function, or a function with certain parameters.
    In PyTorch's form, ``test_add (__main__.TestOps)`` also matches
    ``TestOpsCUDA::test_add_cuda_float32``, if ``cuda`` is among ``device_types``.
    """

    def __init__(self, entries: Iterable[Entry], device_types: Collection[str]) -> None:
        self._device_types = device_types
        # Rules by path and then by function. The function "" stands for the whole path.
        self._paths: dict[str, dict[str, _Rules]] = defaultdict(lambda: defaultdict(_Rules))
        # Rules for a function name in any file.
        self._bare: dict[str, _Rules] = defaultdict(_Rules)
        # Rules in PyTorch's form, by method and then by the start of the class's name.
        self._methods: dict[str, dict[str, _Rules]] = defaultdict(lambda: defaultdict(_Rules))
        for entry in entries:
            if target := _target_of(entry):
                self._add(target, entry)
        # Tests arrive grouped by function, so caching the last lookup serves most of them.
        self._file = self._function = ""
        self._file_rules: list[_Rules] = []
        self._rules: list[_Rules] = []

    def match(self, file: str, name: str) -> Sequence[Entry]:
        """Return every entry that names this test, whatever the entry's platforms."""
        function = name.partition("[")[0]
        if function != self._function or file != self._file:
            if file != self._file:
                self._file_rules = list(self._rules_above(file))
            self._file, self._function = file, function
            self._rules = [*self._rules_within(file, function), *self._file_rules]
        if not self._rules:
            return ()
        parameters = name[len(function) :]
        found: list[Entry] = []
        for rules in self._rules:
            found += rules.by_parameters.get(parameters, ())
            if rules.patterns and parameters:
                found += (each for regex, each in rules.patterns if regex.match(parameters[1:-1]))
            found += rules.whole
        return found

    def _add(self, target: Target, entry: Entry) -> None:
        if target.suite:
            self._methods[target.function][target.suite].add(target, entry)
        elif target.path:
            self._paths[target.path][target.function].add(target, entry)
        else:
            self._bare[target.function].add(target, entry)
            if entry.test == target.function:  # A single word may also be a top-level folder.
                self._paths[entry.test][""].add(target, entry)

    def _rules_above(self, path: str) -> Iterator[_Rules]:
        """Yield the rules for the whole file, and for each folder above it."""
        while path:
            if path in self._paths and "" in self._paths[path]:
                yield self._paths[path][""]
            path = path.rpartition("/")[0]

    def _rules_within(self, file: str, function: str) -> Iterator[_Rules]:
        """Yield the rules that name the function or a class around it."""
        if names := self._paths.get(file):
            scope = function
            while scope:
                if scope in names:
                    yield names[scope]
                scope = scope.rpartition("::")[0]
        classes, _, method = function.rpartition("::")
        if method in self._bare:
            yield self._bare[method]
        if classes and self._methods:
            innermost = classes.rpartition("::")[2]
            for name in self._names_to_try(method):
                for suite, rules in self._methods.get(name, {}).items():
                    if innermost.startswith(suite):
                        yield rules

    def _names_to_try(self, method: str) -> tuple[str, ...]:
        """Return the method's name, and the shorter name that PyTorch also tries.

        The shorter name lacks the dtype at the end, and a device type just before that.
        """
        stem, _, suffix = method.rpartition("_")
        if suffix not in _DTYPES:
            return (method,)
        shorter, _, device = stem.rpartition("_")
        if device in self._device_types:
            return method, shorter
        return method, stem


def file_of(entry: Entry) -> str | None:
    """Return the file or folder that an entry names, or None if it names none."""
    target = _target_of(entry)
    return target.path if target and target.path else None


def _target_of(entry: Entry) -> Target | None:
    try:
        return parse_target(entry.test)
    except BadEntry:
        return None  # Only an entry built in code can be bad here, and it matches nothing.
