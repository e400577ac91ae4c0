"""Compare two caches: fingerprints first, then the text of only those variants that differ."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.kernels.pairing import Pair, pair_up
from pytest_gpushard.kernels.variants import Variant, matches, read_assemblies, read_variants

MAX_DIFFS = 100
MAX_DIFF_LINES = 400

_CONTEXT = 3
_MAX_LINE_LENGTH = 300
_WINDOW = 1000
"""Lines given to difflib, whose time grows faster than its input."""
_CUT = "... the diff is cut short here"


@dataclass(frozen=True)
class Difference:
    status: Literal["changed", "removed", "added"]
    before: Variant | None
    after: Variant | None
    diff: str | None = None
    """None for a variant with no counterpart, and past the limits on diffs."""

    @property
    def variant(self) -> Variant:
        variant = self.after or self.before
        assert variant is not None
        return variant


@dataclass(frozen=True)
class Comparison:
    same: int
    differences: list[Difference]


def compare(reference: Path, current: Path, globs: Sequence[str], warn: Warn) -> Comparison:
    """Raises GpushardError where there is nothing to compare, which must never pass for "same"."""
    if reference.exists() and current.exists() and reference.samefile(current):
        raise GpushardError(f"{reference} and {current} are the same path. Name two caches.")
    old, new = read_variants(reference, globs, warn), read_variants(current, globs, warn)
    names = {each.name for each in (*old, *new)}
    for glob in globs:
        if not any(matches(name, [glob]) for name in names):
            raise GpushardError(f"no kernel of either cache matches {glob!r}. Check --kernel.")
    for cache, variants in ((reference, old), (current, new)):
        if not variants:
            read_variants(cache, (), lambda _: None)  # Refuses a cache with no kernels at all.
    pairing = pair_up(old, new)
    diffs = dict(_diffs(reference, current, _worth_showing(pairing.changed)))
    return Comparison(
        pairing.same,
        [
            *(Difference("changed", *pair, diffs.get(pair)) for pair in pairing.changed),
            *(Difference("removed", each, None) for each in pairing.removed),
            *(Difference("added", None, each) for each in pairing.added),
        ],
    )


def _worth_showing(changed: list[Pair]) -> list[Pair]:
    """One variant of every kernel comes before a second of any."""
    met: Counter[str] = Counter()
    ranks = {}
    for pair in changed:
        ranks[pair] = met[pair[1].name]
        met[pair[1].name] += 1
    return sorted(changed, key=ranks.__getitem__)[:MAX_DIFFS]


def _diffs(reference: Path, current: Path, pairs: list[Pair]) -> Iterator[tuple[Pair, str]]:
    if not pairs:
        return
    old = read_assemblies(reference, {before.assembly_path for before, _ in pairs})
    new = read_assemblies(current, {after.assembly_path for _, after in pairs})
    for before, after in pairs:
        if before.assembly_path in old and after.assembly_path in new:
            lines = [
                *_hunks(before.metadata, after.metadata, "metadata"),
                *_hunks(old[before.assembly_path], new[after.assembly_path], after.suffix),
            ]
            yield (before, after), "\n".join(line[:_MAX_LINE_LENGTH] for line in lines)


def _hunks(before: str, after: str, title: str) -> list[str]:
    if before == after:
        return []
    old, new = before.split("\n"), after.split("\n")
    start = max(_common_lines(old, new) - _CONTEXT, 0)
    old, new = old[start:], new[start:]
    if (tail := _common_lines(old[::-1], new[::-1]) - 2 * _CONTEXT) > 0:
        old, new = old[:-tail], new[:-tail]
    diff = list(difflib.unified_diff(old[:_WINDOW], new[:_WINDOW], n=_CONTEXT, lineterm=""))[2:]
    # Line numbers of the stripped text would match no file.
    lines = [f"@@ {title} @@" if line.startswith("@@") else line for line in diff]
    is_cut = len(lines) > MAX_DIFF_LINES or max(len(old), len(new)) > _WINDOW
    return lines[:MAX_DIFF_LINES] + ([_CUT] if is_cut else [])


def _common_lines(old: list[str], new: list[str]) -> int:
    unequal = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))
