"""List the features that take part in a merge. Reports show their lines in this order."""

from pytest_gpushard.kernels.ahead.report import CompileReport
from pytest_gpushard.kernels.autotune.report import AutotuneReport
from pytest_gpushard.leaks.verdict import LeakReport
from pytest_gpushard.memory.peaks import MemoryReport
from pytest_gpushard.merge.kernel_faults import KernelFaultReport
from pytest_gpushard.merge_api import MergeFeature

FEATURES: list[MergeFeature] = [
    KernelFaultReport(),
    CompileReport(),
    AutotuneReport(),
    LeakReport(),
    MemoryReport(),
]
ARTIFACTS = [feature.artifact for feature in FEATURES if feature.artifact]
