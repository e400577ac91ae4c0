"""Account in a merge for the tests that were left out, and say what an audit has found."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_gpushard.affected import UNAFFECTED
from pytest_gpushard.affected.record import RecordOfInputs
from pytest_gpushard.merge_api import MergeFeature, Results
from pytest_gpushard.model import Attempt
from pytest_gpushard.support.text import duration, listing, plural


class _Audit(NamedTuple):
    since: str
    unaffected: list[Attempt]
    missed: list[str]
    saved: float
    total: float


def _audit(results: Results) -> _Audit | None:
    marked = [each for each in results.finals if UNAFFECTED.name in each.attachments]
    if not marked:
        return None
    return _Audit(
        UNAFFECTED.of(marked[0])[0],
        marked,
        [each.key for each in marked if each.fails_the_job],
        sum(each.elapsed for each in marked),
        sum(each.elapsed for each in results.finals),
    )


def _commit(since: str) -> str:
    """Return a commit as people name it. A ``+`` stands before the digest of uncommitted edits."""
    return since[:12] + " with edits" * ("+" in since) or "the recorded run"


def unaffected_text(count: int, since: str) -> str:
    """Return the words for the tests that a selection has left out."""
    are, they = ("is", "it") if count == 1 else ("are", "they")
    return f"{count:,} {are} unaffected since {_commit(since)}, where {they} passed"


class SelectionReport(MergeFeature):
    """Reports a selection or an audit, and keeps the record."""

    artifact = RecordOfInputs()

    def lines(self, results: Results) -> Iterator[str]:
        if results.unaffected:
            text = unaffected_text(len(results.unaffected), results.unaffected_since)
            yield f"{len(results.finals):,} ran; {text}."
        if audit := _audit(results):
            yield (
                f'Audit: since {_commit(audit.since)}, select = "affected" would have left out '
                f"{len(audit.unaffected):,} of {plural(len(results.finals), 'test')}, saved "
                f"{duration(audit.saved)} of {duration(audit.total)}, and missed "
                f"{plural(len(audit.missed), 'failure') if audit.missed else 'no failure'}."
            )
            yield from listing((f"MISSED {key}" for key in audit.missed), limit=50, indent="")

    def data(self, results: Results) -> dict[str, Any]:
        data: dict[str, Any] = {}
        if results.unaffected:
            data["unaffected"] = {"since": results.unaffected_since, "tests": results.unaffected}
        if audit := _audit(results):
            data["audit"] = {
                "since": audit.since,
                "unaffected": len(audit.unaffected),
                "saved_seconds": round(audit.saved, 3),
                "missed": audit.missed,
            }
        return data
