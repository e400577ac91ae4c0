"""Our uses of the private API of coverage.py, where a run has loaded it."""

import sys
from collections.abc import Iterable
from typing import Any


def _running_coverage() -> Any:
    return getattr(sys.modules.get("coverage"), "Coverage", None) and (
        sys.modules["coverage"].Coverage.current()
    )


def is_any_measured(files: Iterable[str]) -> bool:
    """Return whether coverage.py is measuring one of these files."""
    if not (coverage := _running_coverage()):
        return False
    return any(coverage._inorout.should_trace(file).trace for file in files)
