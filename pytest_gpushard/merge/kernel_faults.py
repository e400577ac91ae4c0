"""Name the kernels that killed a GPU context, in a merge's reports."""

from collections.abc import Iterable
from typing import Any

from pytest_gpushard.merge_api import MergeFeature, Results
from pytest_gpushard.model import KERNEL_FAULTS, KernelFault


class KernelFaultReport(MergeFeature):
    """Gives a line for each test that was run once more after a dead context."""

    def lines(self, results: Results) -> Iterable[str]:
        return [fault.describe() for fault in _faults(results)]

    def data(self, results: Results) -> dict[str, Any]:
        return {"kernel_faults": [fault._asdict() for fault in _faults(results)]}


def _faults(results: Results) -> list[KernelFault]:
    attempts = (each for own in results.attempts_by_shard.values() for each in own if each.cause)
    # Each retry of a test has the same finding.
    return list(dict.fromkeys(fault for each in attempts for fault in KERNEL_FAULTS.of(each)))
