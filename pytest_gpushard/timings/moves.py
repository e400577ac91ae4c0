"""Find where files have moved to, so that timings, history and list entries can follow them.

git is asked first. CI usually clones one commit, in which git sees no move. There the timings tell:
they know each file's content and tests, and remember the moves that an update has seen.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from posixpath import basename, dirname, join

from pytest_gpushard.keys import function_of, is_under
from pytest_gpushard.model import FileTimings, TimingTable
from pytest_gpushard.support.files import content_digest
from pytest_gpushard.support.git import GitError, offline_git

_MAX_COMMITS = 1000
"""How far back git looks. An older move is in the timings by now."""
_MAX_PATHS = 500
"""With more paths than this, git compares all files, since a command line has a limit."""
_MAX_MOVES_IN_A_ROW = 10
_FEWEST_SHARED_TESTS = 3
"""Unrelated files often share a ``test_forward`` and a ``test_backward``."""
_RENAMES = ("-M", "--diff-filter=R", "--name-status", "--relative", "-z")


def find_moves(root: Path, paths: Iterable[str], table: TimingTable) -> dict[str, str]:
    """Return, by its old path, each moved file that is or lies in a path that no longer exists.

    ``table`` must have been through ``follow_moves``.
    """
    if not (gone := missing(root, paths)):
        return {}
    recorded = {old: file for file, each in table.files.items() for old in each.moved_from}
    moves = {old: new for old, new in recorded.items() if _lies_in(old, gone)}
    return _seen_by_git(root, gone - moves.keys()) | moves


def follow_moves(root: Path, table: TimingTable) -> TimingTable:
    """Return the table with each moved file under its new path."""
    if not (gone := missing(root, table.files)):
        return table
    moves = _seen_by_git(root, gone)
    unexplained = {old: table.files[old] for old in sorted(gone - moves.keys())}
    moves |= _alike(root, unexplained, {*table.files, *moves.values()})
    files = dict(table.files)
    for old, new in moves.items():
        if old in files and new not in files:
            timings = files.pop(old)
            earlier = (each for each in timings.moved_from if each != new)
            files[new] = replace(timings, moved_from=(*earlier, old))
    return replace(table, files=files)


def follow_all_moves(root: Path, tables: Mapping[str, TimingTable]) -> dict[str, TimingTable]:
    """Return every config's table with each moved file under its new path."""
    return {config: follow_moves(root, table) for config, table in tables.items()}


def missing(root: Path, paths: Iterable[str]) -> set[str]:
    """Return the paths that do not exist."""
    return {path for path in paths if not os.path.lexists(os.path.join(root, path))}


def _lies_in(file: str, paths: Collection[str]) -> bool:
    return file in paths or any(is_under(file, path) for path in paths)


def _seen_by_git(root: Path, gone: Collection[str]) -> dict[str, str]:
    """Return the moves in the last commits and in the index, each followed to its end."""
    if not gone:
        return {}
    steps: dict[str, str] = {}
    with suppress(GitError):
        steps = _renames(offline_git(root, "diff", *_RENAMES, "HEAD", "--"))
        history = offline_git(
            root, "rev-list", "--first-parent", "--parents", f"-n{_MAX_COMMITS}", "@"
        )
        # With its first parent alone, a merge shows all that its branch has moved.
        pairs = {line.split()[0]: line.split()[:2] for line in history.splitlines()}
        wanted = set(gone)
        for _ in range(_MAX_MOVES_IN_A_ROW):
            steps = _moves_of(root, wanted, pairs) | steps
            # A file may have moved on from its new place.
            ends = (new for old, new in steps.items() if _lies_in(old, wanted))
            if not (wanted := missing(root, ends) - steps.keys()):
                break
    moves = {}
    for old in (each for each in steps if _lies_in(each, gone)):
        new = steps[old]
        for _ in range(_MAX_MOVES_IN_A_ROW):
            new = steps.get(new, new) if missing(root, [new]) else new
        if not missing(root, [new]):
            moves[old] = new
    return moves


def _moves_of(root: Path, paths: Collection[str], pairs: Mapping[str, list[str]]) -> dict[str, str]:
    """Return the moves of the commits that removed these paths. Only those are compared in full."""

    def compare(commits: Iterable[str], *options: str) -> str:
        lines = "".join(f"{' '.join(pairs[commit])}\n" for commit in commits)
        return offline_git(root, "diff-tree", "--stdin", "-r", *options, data=lines)

    names = [f":(literal){path}" for path in sorted(paths)] if len(paths) <= _MAX_PATHS else []
    removing = compare(pairs, "--no-renames", "--diff-filter=D", "-s", "--", *names).split()
    # Oldest first, so that a later move of one path wins.
    return _renames(compare(reversed(removing), "--no-commit-id", *_RENAMES))


def _renames(output: str) -> dict[str, str]:
    fields = output.split("\0")
    return dict(zip(fields[1::3], fields[2::3], strict=False))


def _alike(root: Path, gone: Mapping[str, FileTimings], taken: Collection[str]) -> dict[str, str]:
    """Match each file with the one new file that has its content, or its name and its tests.

    A wrong match would quarantine tests that nobody has listed, so a doubtful one is no match.
    """
    if not gone:
        return {}
    try:
        listed = offline_git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        is_shallow = offline_git(root, "rev-parse", "--is-shallow-repository").strip() == "true"
    except GitError:
        return {}
    names = set(map(basename, gone))
    by_name, by_digest = defaultdict(list), defaultdict(list)
    for file in set(listed.split("\0")).difference(taken):
        name = basename(file)
        if name in names or (name.endswith(".py") and "test" in name):
            by_name[name].append(file)
            by_digest[content_digest(root / file)].append(file)

    def candidates(old: str) -> Iterator[list[str]]:
        copies = by_digest[gone[old].digest] if gone[old].digest else []
        yield copies
        yield [each for each in copies if basename(each) == basename(old)]
        if is_shallow:  # Otherwise git has compared the files, and found them too different.
            yield [each for each in by_name[basename(old)] if _has_tests(root / each, gone[old])]

    found = ((old, next((c[0] for c in candidates(old) if len(c) == 1), "")) for old in gone)
    moves = {old: new for old, new in found if new}
    if not is_shallow:
        return moves
    # An edited file with few tests has moved with its folder, if the folder's other files have.
    folders = {dirname(old): dirname(new) for old, new in moves.items()}
    for old in gone.keys() - moves.keys():
        new = join(folders.get(dirname(old), dirname(old)), basename(old))
        if new in by_name[basename(old)] and _has_tests(root / new, gone[old], fewest=1):
            moves[old] = new
    return moves


def _has_tests(file: Path, timings: FileTimings, fewest: int = _FEWEST_SHARED_TESTS) -> bool:
    """Return whether a file and these timings share enough test functions, and most of each."""
    known = {function_of(name).rpartition("::")[2] for name in timings.tests}
    try:
        defined = set(re.findall(r"\bdef (test\w*)\(", file.read_text("utf-8", "replace")))
    except OSError:
        return False
    shared = len(known & defined)
    return shared >= fewest and shared > len(known | defined) / 2
