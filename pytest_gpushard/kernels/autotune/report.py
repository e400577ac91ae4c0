"""Say in a merge how much autotuning was left out."""

from collections import Counter
from typing import Any

from pytest_gpushard.kernels.autotune import TUNINGS
from pytest_gpushard.merge_api import MergeFeature, Results
from pytest_gpushard.support.text import plural


class AutotuneReport(MergeFeature):
    """Tells a run that timed every config from one that took a shortcut."""

    def lines(self, results: Results) -> list[str]:
        counts = _counts(results)
        if not (left_out := counts["reused"] + counts["first"]):
            return []
        took = "the recorded winner" if counts["reused"] else "the first config that launches"
        choices = plural(counts.total(), "choice")
        return [f"Autotuning was left out: {left_out:,} of {choices} of a config took {took}."]

    def data(self, results: Results) -> dict[str, Any]:
        counts = _counts(results)
        ways = {how: counts[how] for how in ("tuned", "reused", "first")}
        return {"autotuning": ways if counts else None}


def _counts(results: Results) -> Counter[str]:
    # A reused pass may have run with a config that an earlier, failed test had chosen.
    attempts = results.every_attempt
    return Counter(t.how for each in attempts if each.attachments for t in TUNINGS.of(each))
