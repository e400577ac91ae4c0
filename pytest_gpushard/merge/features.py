"""List the features that take part in a merge. Reports show their lines in this order."""

from pytest_gpushard.affected.report import SelectionReport
from pytest_gpushard.kernels.ahead.report import CompileReport
from pytest_gpushard.kernels.autotune.report import AutotuneReport
from pytest_gpushard.leaks.verdict import LeakReport
from pytest_gpushard.memory.peaks import MemoryReport
from pytest_gpushard.merge.kernel_faults import KernelFaultReport
from pytest_gpushard.merge_api import MergeFeature
from pytest_gpushard.rotation.turns import RotationReport
from pytest_gpushard.stress.report import StressReport

FEATURES: list[MergeFeature] = [
    RotationReport(),
    StressReport(),
    KernelFaultReport(),
    SelectionReport(),
    CompileReport(),
    AutotuneReport(),
    LeakReport(),
    MemoryReport(),
]
ARTIFACTS = [feature.artifact for feature in FEATURES if feature.artifact]
