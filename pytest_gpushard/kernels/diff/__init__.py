"""Compare two kernel caches, and give the result as text, Markdown or JSON.

The variants of the two caches are first paired by their fingerprints. Only the pairs that differ
have their assembly read again to make a diff.
"""

import difflib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.kernels.diff.variants import Variant, matches, read_assemblies, read_variants
from pytest_gpushard.support.text import code, fenced, one_line, plural

MAX_DIFFS = 100
_MAX_DIFF_LINES = 400

_CONTEXT = 3
_MAX_LINE_LENGTH = 300
_WINDOW = 1000
"""The most lines given to difflib, whose time grows faster than its input."""
_CUT = "... the diff is cut short here"
_Key = Callable[[Variant], Hashable]
Pair = tuple[Variant, Variant]

# Constants such as a block size are in no metadata, so options alone cannot tell variants apart.
_LOOSER_KEYS: tuple[_Key, ...] = (
    lambda each: (each.options, each.outline),
    lambda each: (each.launch, each.program or each.code),
    lambda each: (each.launch, each.outline),
    lambda each: each.options,
)

VERSION = 1

_STATUSES = ("changed", "removed", "added")
_MAX_LISTED = 50
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class Difference:
    """A difference is one variant that was changed, removed or added."""

    status: Literal["changed", "removed", "added"]
    before: Variant | None
    after: Variant | None
    diff: str | None = None
    """None if the variant was added or removed, or if a limit on diffs was reached."""

    @property
    def variant(self) -> Variant:
        """Return the current variant, or the reference one if it was removed."""
        variant = self.after or self.before
        assert variant is not None
        return variant


@dataclass(frozen=True)
class Comparison:
    """A comparison counts the variants that are the same, and lists the others."""

    same: int
    differences: list[Difference]


@dataclass(frozen=True)
class Pairing:
    """A pairing sorts the variants of two caches into same, changed, removed and added."""

    same: int
    changed: list[Pair]
    removed: list[Variant]
    added: list[Variant]


def compare(reference: Path, current: Path, globs: Sequence[str], warn: Warn) -> Comparison:
    """Compare the kernels that match ``globs`` in two caches.

    Raise ``GpushardError`` if there is nothing to compare, so that this is never reported as
    "same".
    """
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


def pair_up(reference: Iterable[Variant], current: Iterable[Variant]) -> Pairing:
    """Decide which variant of the current cache corresponds to which of the reference.

    The strictest key is tried first, and then looser ones on the variants that are left. Copies of
    a variant, as in the caches of two phases, count once.
    """
    old, new = _distinct(reference), _distinct(current)
    old_outputs, new_outputs = set(map(_output, old)), set(map(_output, new))
    same, old, new = _match(old, new, _identity)
    changed, old, new = _match(old, new, lambda each: (each.options, each.program or each.code))
    # An edit that compiles to the same code is no change.
    old = [each for each in old if _output(each) not in new_outputs]
    unmatched = [each for each in new if _output(each) not in old_outputs]
    unchanged, new = len(same) + len(new) - len(unmatched), unmatched
    for key in _LOOSER_KEYS:
        pairs, old, new = _match(old, new, key)
        changed += pairs
    return Pairing(unchanged, sorted(changed, key=lambda pair: _order(pair[1])), old, new)


def as_text(comparison: Comparison) -> str:
    """Return the comparison as plain text, with its diffs."""
    lines = [_headline(comparison)]
    lines += [f"  {name}: {tally}" for name, tally in _kernels(comparison).items()]
    for each in comparison.differences:
        lines += ["", f"{each.status}: {_title(each)}"]
        if each.before:
            lines.append(f"  reference: {each.before.assembly_path}")
        if each.after:
            lines.append(f"  current:   {each.after.assembly_path}")
        if each.diff:
            lines += each.diff.split("\n")
    for note in _notes(comparison):
        lines += ["", note]
    return "".join(one_line(line.expandtabs(4)) + "\n" for line in lines)


def markdown_blocks(comparison: Comparison) -> Iterator[str]:
    """Yield the comparison as Markdown blocks, with the summary first and the diffs last."""
    yield f"### {_headline(comparison)}"
    kernels = list(_kernels(comparison).items())
    if kernels:
        yield "\n".join(
            f"- {code(name[:_MAX_NAME_LENGTH])}: {tally}" for name, tally in kernels[:_MAX_LISTED]
        )
    if len(kernels) > _MAX_LISTED:
        yield f"And {plural(len(kernels) - _MAX_LISTED, 'more kernel')}."
    yield from _notes(comparison)
    for each in comparison.differences:
        if each.diff:
            yield f"{code(_title(each))}\n\n{fenced(each.diff, 'diff')}"


def failure_blocks(message: str) -> list[str]:
    """Return the Markdown blocks that say why the caches could not be compared."""
    return ["### Kernels could not be compared", fenced(message)]


def as_data(comparison: Comparison) -> dict[str, Any]:
    """Return the comparison in the form that ``--json`` prints."""
    return {
        "version": VERSION,
        "verdict": "different" if comparison.differences else "same",
        "same": comparison.same,
        "differences": [
            {
                "status": each.status,
                "kernel": each.variant.name,
                "options": each.variant.launch,
                "reference": each.before.assembly_path if each.before else None,
                "current": each.after.assembly_path if each.after else None,
                "diff": each.diff,
            }
            for each in comparison.differences
        ],
    }


def _match(
    old: list[Variant], new: list[Variant], key: _Key
) -> tuple[list[Pair], list[Variant], list[Variant]]:
    """Return the pairs that agree in name and key, and the unpaired variants of each side."""
    waiting: dict[Hashable, deque[Variant]] = defaultdict(deque)
    for each in old:
        waiting[each.name, key(each)].append(each)
    pairs, unpaired = [], []
    for each in new:
        if candidates := waiting.get((each.name, key(each))):
            pairs.append((candidates.popleft(), each))
        else:
            unpaired.append(each)
    taken = {before for before, _ in pairs}
    return pairs, [each for each in old if each not in taken], unpaired


def _distinct(variants: Iterable[Variant]) -> list[Variant]:
    return sorted({_identity(each): each for each in variants}.values(), key=_order)


def _output(variant: Variant) -> Hashable:
    return variant.name, variant.metadata, variant.code


def _identity(variant: Variant) -> Hashable:
    return _output(variant), variant.program


def _order(each: Variant) -> tuple[str | bytes, ...]:
    return each.name, each.launch, each.outline, each.code, each.program, each.metadata


def _worth_showing(changed: list[Pair]) -> list[Pair]:
    """Pick the pairs that get a diff, taking one of every kernel before a second of any."""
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
    """Return the lines of a unified diff, cut short if it is long."""
    if before == after:
        return []
    old, new = before.split("\n"), after.split("\n")
    # Drop the equal lines at both ends, apart from some context, before difflib sees them.
    start = max(_common_lines(old, new) - _CONTEXT, 0)
    old, new = old[start:], new[start:]
    if (tail := _common_lines(old[::-1], new[::-1]) - 2 * _CONTEXT) > 0:
        old, new = old[:-tail], new[:-tail]
    diff = list(difflib.unified_diff(old[:_WINDOW], new[:_WINDOW], n=_CONTEXT, lineterm=""))[2:]
    # Leave out line numbers: debug lines were stripped, so they would match no file.
    lines = [f"@@ {title} @@" if line.startswith("@@") else line for line in diff]
    is_cut = len(lines) > _MAX_DIFF_LINES or max(len(old), len(new)) > _WINDOW
    if is_cut:
        return [*lines[:_MAX_DIFF_LINES], _CUT]
    return lines


def _common_lines(old: list[str], new: list[str]) -> int:
    """Return how many lines at the start of both lists are equal."""
    unequal = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))


def _headline(comparison: Comparison) -> str:
    if not comparison.differences:
        return f"Kernels are the same: {plural(comparison.same, 'variant')} compared"
    tally = _tally(Counter(each.status for each in comparison.differences))
    return f"Kernels differ: {tally}, {comparison.same:,} the same"


def _kernels(comparison: Comparison) -> dict[str, str]:
    counts: dict[str, Counter[str]] = {}
    for each in comparison.differences:
        counts.setdefault(each.variant.name, Counter())[each.status] += 1
    return {name: _tally(statuses) for name, statuses in counts.items()}


def _tally(counts: Counter[str]) -> str:
    return ", ".join(
        f"{plural(counts[status], 'variant')} {status}" for status in _STATUSES if counts[status]
    )


def _title(difference: Difference) -> str:
    return f"{difference.variant.name} ({difference.variant.launch})"


def _notes(comparison: Comparison) -> Iterator[str]:
    hidden = sum(each.status == "changed" and not each.diff for each in comparison.differences)
    if hidden:
        yield f"No diff is shown for {plural(hidden, 'changed variant')}. Narrow with `--kernel`."
