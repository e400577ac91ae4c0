"""Say what the mode ``stress`` has found, in the terminal and in the merge."""

from collections.abc import Iterable, Iterator
from typing import Any

from pytest_gpushard.merge_api import MergeFeature, Results
from pytest_gpushard.model import EXPLANATIONS, Attempt
from pytest_gpushard.stress import STRESSED, Note
from pytest_gpushard.support.text import listing, plural

_NOTES: dict[Note, str] = {
    "fixed-values": "failed under every other seed, so stress took that for a comparison with "
    "fixed values, and kept the seeds",
    "not-repeatable": "failed on any second run in one process, so only the first run has checked "
    "what follows the failing line",
    "timed": "ran once, since dirty memory and other configs would change the speed",
    "cut-short": "had fewer tries, as the time budget was used up",
}
_MOST_LISTED = 50


def findings(finals: Iterable[Attempt]) -> Iterator[str]:
    """Yield the cause of each failure, and the tests that could not be varied in every way."""
    stressed = [(attempt, each) for attempt in finals for each in STRESSED.of(attempt)]
    causes = (
        f"CAUSE {attempt.key} - {each.cause}: {' '.join(each.evidence)}"
        for attempt, _ in stressed
        for each in EXPLANATIONS.of(attempt)
    )
    yield from listing(causes, _MOST_LISTED, indent="")
    for note, words in _NOTES.items():
        if keys := [attempt.key for attempt, each in stressed if each.note == note]:
            yield f"{plural(len(keys), 'test')} {words}:"
            yield from listing(keys)


class StressReport(MergeFeature):
    """Repeats the shards' findings."""

    def lines(self, results: Results) -> Iterable[str]:
        return findings(each for each in results.finals if each.attachments)

    def data(self, results: Results) -> dict[str, Any]:
        tests = {
            attempt.key: {
                "tries": each.tries,
                "note": each.note or None,
                "cause": next((found.cause for found in EXPLANATIONS.of(attempt)), None),
            }
            for attempt in results.finals
            if attempt.attachments
            for each in STRESSED.of(attempt)
        }
        return {"stress": tests} if tests else {}
