"""Describe leaks and other memory growth, for failures and summaries."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile

from pytest_gpushard.model import Attempt, Growth, GrowthVerdict
from pytest_gpushard.sizes import size_text
from pytest_gpushard.support.text import listing, plural

_HEADINGS: dict[GrowthVerdict, str] = {
    "leak": "leaked",
    "unconfirmed": "grew, but could not be run again, so a leak is unconfirmed",
    "once": "grew only once, which is no leak",
}
_OBJECTS_HEADING = "What leaked:"


def failure_text(growth: Sequence[Growth], objects: Sequence[str]) -> str:
    """Return the failure message of a leaking test. ``objects`` describes what leaked."""
    lines = [f"Memory leak: {growth_summary(growth)}."]
    for each in growth:
        sizes = ", ".join(f"{size:,}" for size in each.sizes)
        lines.append(f"  {each.probe} on {each.device} grew on each repeat: {sizes} bytes")
    if objects:
        lines += [_OBJECTS_HEADING, *(f"  {line}" for line in objects)]
    return "\n".join([*lines, "If this is meant, mark the test with no_leak_check."])


def leaked_objects(details: str) -> list[str]:
    """Return the ``objects`` that ``failure_text`` wrote into a failure, each with its holder."""
    lines = details.partition(f"\n{_OBJECTS_HEADING}\n")[2].splitlines()
    return [line.strip() for line in takewhile(lambda line: line.startswith("  "), lines)]


def by_size(attempts: Iterable[Attempt], verdict: GrowthVerdict) -> list[Attempt]:
    """Return the attempts whose growth has this verdict, largest first."""
    found = [each for each in attempts if each.growth and each.growth[0].verdict == verdict]
    return sorted(found, key=lambda each: (-largest(each.growth).size, each.key))


def largest(growth: Sequence[Growth]) -> Growth:
    """Return the growth of the counter that grew most."""
    return max(growth, key=lambda each: each.size)


def growth_lines(
    attempts: Sequence[Attempt], *, new: Collection[str] = (), verbose: bool = False
) -> Iterator[str]:
    """Yield the summary of the tests that grew, by verdict and largest first.

    ``new`` holds the keys of the leaking tests that the history had not seen.
    """
    if not by_size(attempts, "leak"):
        yield "No test leaked."
    for verdict, heading in _HEADINGS.items():
        if found := by_size(attempts, verdict):
            yield f"{plural(len(found), 'test')} {heading}:"
            limit = 5 if verdict == "once" and not verbose else 200
            yield from listing((_row(attempt, new) for attempt in found), limit)


def _row(attempt: Attempt, new: Collection[str]) -> str:
    row = f"{attempt.key}: {growth_summary(attempt.growth)}"
    return f"NEW {row}" if attempt.key in new else row


def growth_summary(growth: Sequence[Growth]) -> str:
    """Describe the largest growth in a few words, such as ``32 MiB a run (torch, cuda:0)``."""
    most = largest(growth)
    size = size_text(most.size)
    if most.verdict == "leak":
        size = f"{size} a run"
    elif most.probe == "python":  # Until a leak is confirmed, it gives only an upper bound.
        size = f"up to {size}"
    return f"{size} ({most.probe}, {most.device})"
