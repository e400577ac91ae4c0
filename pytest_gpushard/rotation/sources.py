"""Digest the code of each test, so that an edit to one test leaves its neighbours as they were."""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

from pytest_gpushard.receipts.inputs import digest_of

_SHARED = ""


class SourceDigests:
    """A test's code is its function, and all of its file that is no test, such as kernels."""

    def __init__(self) -> None:
        self._parts_of = cache(_digests_of_parts)

    def of(self, path: Path, name: str) -> str:
        """Return the digest of a test, given its name in the file, as in ``TestA::test_b[1]``."""
        parts = self._parts_of(path)
        function = name.partition("[")[0].rpartition("::")[2]
        # A name that the file does not define was generated, perhaps from any of its functions.
        return parts[_SHARED] + parts[function] if function in parts else _digest(parts)


def _digests_of_parts(path: Path) -> dict[str, str]:
    """Return a digest for each test function by its name, and one for the rest of the file."""
    try:
        source = path.read_bytes()
    except OSError:  # A plugin may make tests that have no file.
        source = b""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Or a file that is not Python.
        nodes = []
    owners: dict[int, str] = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name[:4] == "test":
            first = min(each.lineno for each in (node, *node.decorator_list))
            owners |= dict.fromkeys(range(first, (node.end_lineno or first) + 1), node.name)
    parts: defaultdict[str, list[bytes]] = defaultdict(list, {_SHARED: []})
    for number, line in enumerate(source.splitlines(), 1):
        if line.strip():
            parts[owners.get(number, _SHARED)].append(line)
    return {name: _digest(lines) for name, lines in parts.items()}


def _digest(value: object) -> str:
    return digest_of(value)[:6]
