"""Take test keys apart, and match them against globs.

A key is ``file::Class::function[parameters]``. The part after the file is the test's *name*.
Parameters may hold any text, ``::`` included.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from pytest_gpushard.errors import GpushardError

_MAX_DOUBLE_STARS = 3
MAX_DEPTH = 16
"""Classes nested deeper than this are not split between shards."""

_FOLDERS = "(?:[^/:]+/)*"
_WILDCARDS = {"**/": _FOLDERS, "**": "[^:]*", "*": "[^/:]*", "?": "[^/:]"}
_PARAMETER_WILDCARDS = {"*": ".*", "?": "."}
_STARS = (_WILDCARDS["*"], _PARAMETER_WILDCARDS["*"])
_REPEATS = (*_STARS, _WILDCARDS["**"], _FOLDERS)


def split_key(key: str) -> tuple[str, str]:
    """Return a key's file and name. The name is empty if the key is a whole file."""
    file, _, name = key.partition("::")
    return file, name


def join_key(file: str, name: str) -> str:
    """Return the key of a test in a file, or of the file itself if ``name`` is empty."""
    return f"{file}::{name}" if name else file


def function_of(name: str) -> str:
    """Return a name or key without its parameters."""
    return name.partition("[")[0]


def class_of(name: str) -> str:
    """Return the ``Outer::Inner`` part of a name, or ``""`` for a plain function."""
    return function_of(name).rpartition("::")[0]


def scopes_around(function: str) -> list[str]:
    """Return a function, its classes from the inside out, and ``""`` for the file."""
    if "::" not in function:
        return [function, ""] if function else [""]
    parts = function.split("::", MAX_DEPTH)[:MAX_DEPTH]
    return ["::".join(parts[:length]) for length in range(len(parts), -1, -1)]


def normalize_key(key: str) -> str:
    """Return a key with forward slashes in its path and no leading ``./``."""
    file, separator, name = key.partition("::")
    return file.replace("\\", "/").removeprefix("./") + separator + name


def fold(name: str) -> str:
    """Return a label as it is compared: without case or spaces."""
    return "".join(name.casefold().split())


def is_under(file: str, folder: str) -> bool:
    """Return whether ``file`` is ``folder`` or lies below it. ``.`` holds everything."""
    return folder in (".", file) or file.startswith(folder + "/")


class Globs:
    """Matches keys. A pattern for a folder, file, class or function covers all below it.

    ``*`` and ``?`` stay within one part of a key and ``**`` crosses folders. Brackets are
    literal. A pattern whose path has no slash matches a file or folder at any depth.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(sorted({normalize_key(each).rstrip("/") for each in patterns}))
        either = "|".join(_translate(each, number) for number, each in enumerate(self.patterns))
        self._regex = re.compile(rf"(?:{either})(?=$|/|::|\[)", re.DOTALL)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def covers(self, key: str) -> bool:
        """Return whether a pattern matches the key, or a folder, file or class that holds it."""
        return bool(self.patterns) and self._regex.match(key) is not None

    def unit_of(self, key: str) -> str | None:
        """Return the widest of the key's file, classes and function that a pattern covers."""
        if not self.covers(key):
            return None
        parts = function_of(key).split("::")
        prefixes = ("::".join(parts[:length]) for length in range(1, len(parts) + 1))
        return next(filter(self.covers, prefixes), key)


def _translate(pattern: str, number: int) -> str:
    """Return a glob as a regular expression. ``number`` makes its group names unique."""
    head, bracket, parameters = pattern.partition("[")
    head = re.sub(r"(?:\*\*/)+", "**/", re.sub(r"\*{3,}", "**", head))
    if head.count("**") > _MAX_DOUBLE_STARS:
        raise GpushardError(
            f"the glob {pattern[:200]!r} could take very long to match. "
            f"Use ** at most {_MAX_DOUBLE_STARS} times in it."
        )
    start = "" if "/" in split_key(head)[0] else _FOLDERS
    parts = [
        _WILDCARDS.get(token) or re.escape(token)
        for token in re.findall(r"\*\*/|\*\*|.", head, re.DOTALL)
    ]
    parts += (
        _PARAMETER_WILDCARDS.get(character) or re.escape(character)
        for character in re.sub(r"\*+", "*", bracket + parameters)
    )
    return start + _without_backtracking(parts, f"g{number}")


def _without_backtracking(parts: Sequence[str], prefix: str) -> str:
    """Join the parts so that text between two stars is tried only at its first match.

    No later match could do better. A lookahead and a reference to it stand in for an atomic group,
    which Python 3.10 lacks.
    """
    repeats = [index for index, part in enumerate(parts) if part in _REPEATS]
    regex = list(parts)
    for first, second in pairwise(repeats):
        if parts[first] in _STARS and parts[second] != _FOLDERS:
            name = f"{prefix}_{first}"
            regex[first] = f"(?=(?P<{name}>{parts[first]}?"
            regex[second - 1] += f"))(?P={name})"
    return "".join(regex)
