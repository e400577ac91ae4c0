"""What collection found, as the process that collected tells the rest of the run."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_gpushard.model.receipt import FileRecord, PlanRecord


@dataclass(frozen=True)
class Manifest:
    plan: PlanRecord
    files: Sequence[FileRecord]
    keys: Sequence[str]
    """The tests to run, in the order of pytest's items."""

    @property
    def others_have_tests(self) -> bool:
        return any(file.status == "foreign" or file.others for file in self.files)
