"""Test keys, ``file::Class::function[parameters]``, and the globs that select them.

The part after the file is the test's *name*. Parameters may hold any text, ``::`` included.
"""

import re
from collections.abc import Iterable


def split_key(key: str) -> tuple[str, str]:
    """The file and the name. The name is empty for a key that is a whole file."""
    file, _, name = key.partition("::")
    return file, name


def join_key(file: str, name: str) -> str:
    return f"{file}::{name}" if name else file


def function_of(name: str) -> str:
    """A name or key without its parameters."""
    return name.partition("[")[0]


def class_of(name: str) -> str:
    """The ``Outer::Inner`` part of a name, or nothing for a plain function."""
    return function_of(name).rpartition("::")[0]


def normalize_key(key: str) -> str:
    """A key as someone typed it, with its path made POSIX. Parameters stay as they are."""
    file, separator, name = key.partition("::")
    return file.replace("\\", "/").removeprefix("./") + separator + name


def is_under(file: str, folder: str) -> bool:
    """Whether ``file`` is ``folder`` or lies below it. ``.`` holds everything."""
    return folder in (".", file) or file.startswith(folder + "/")


class Globs:
    """Patterns over keys. One that names a folder, file, class or function covers all below it.

    ``*`` and ``?`` stay within one part of a key and ``**`` crosses folders. Brackets are
    literal. A pattern whose path has no slash matches a file or folder at any depth.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(sorted({normalize_key(each).rstrip("/") for each in patterns}))
        either = "|".join(map(_translate, self.patterns))
        self._regex = re.compile(rf"(?:{either})(?=$|/|::|\[)", re.DOTALL)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def covers(self, key: str) -> bool:
        return bool(self.patterns) and self._regex.match(key) is not None

    def unit_of(self, key: str) -> str | None:
        """The widest of the file, classes and function of ``key`` that a pattern covers."""
        if not self.covers(key):
            return None
        parts = function_of(key).split("::")
        prefixes = ("::".join(parts[:length]) for length in range(1, len(parts) + 1))
        return next(filter(self.covers, prefixes), key)


_FOLDERS = "(?:[^/:]+/)*"
_WILDCARDS = {"**/": _FOLDERS, "**": "[^:]*", "*": "[^/:]*", "?": "[^/:]"}
_PARAMETER_WILDCARDS = {"*": ".*", "?": "."}


def _translate(pattern: str) -> str:
    head, bracket, parameters = pattern.partition("[")
    regex = "" if "/" in split_key(head)[0] else _FOLDERS
    for token in re.findall(r"\*\*/|\*\*|.", head, re.DOTALL):
        regex += _WILDCARDS.get(token) or re.escape(token)
    for character in re.sub(r"\*+", "*", bracket + parameters):
        regex += _PARAMETER_WILDCARDS.get(character) or re.escape(character)
    return regex
