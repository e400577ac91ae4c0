"""Our uses of the private API of coverage.py and pytest-cov."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest
    from coverage import Coverage


def _running_coverage() -> Any:
    return getattr(sys.modules.get("coverage"), "Coverage", None) and (
        sys.modules["coverage"].Coverage.current()
    )


def is_any_measured(files: Iterable[str]) -> bool:
    """Return whether coverage.py is measuring one of these files."""
    if not (coverage := _running_coverage()):
        return False
    return any(coverage._inorout.should_trace(file).trace for file in files)


def judge_coverage(cov: "Coverage", percent: float, required: float) -> tuple[str, bool]:
    """Return a total as coverage.py shows it, and whether it is enough, rounded as there."""
    from coverage.results import display_covered, should_fail_under

    precision = cov.config.precision
    return display_covered(percent, precision), not should_fail_under(percent, required, precision)


class PytestCov:
    """pytest-cov's plugin in the main process, once it has begun to measure."""

    def __init__(self, plugin: Any) -> None:
        self._options, self._controller = plugin.options, plugin.cov_controller
        self.folder = Path(self._controller.topdir)
        """The working folder in which it began."""
        self.threshold = float(self._options.cov_fail_under or 0)
        self.precision: int = getattr(
            self._options, "cov_precision", self.coverage.config.precision
        )
        asked = self._options.cov_report  # Its default is a list.
        self.reports: dict[str, str | None] = (
            dict(asked) if isinstance(asked, dict) else dict.fromkeys(asked)
        )

    @staticmethod
    def of(config: "pytest.Config") -> "PytestCov | None":
        """Return the plugin, or None if it is not measuring."""
        plugin = config.pluginmanager.get_plugin("_cov")
        return PytestCov(plugin) if getattr(plugin, "cov_controller", None) else None

    @property
    def coverage(self) -> "Coverage":
        """What measures. After the last test it is another object, with all workers' data."""
        cov: Coverage = self._controller.cov
        return cov

    @property
    def lost_a_worker(self) -> bool:
        """Whether a worker ended without saving its data."""
        return bool(self._controller.failed_workers)

    def drop_threshold(self) -> None:
        """Keep this run from failing for its coverage."""
        self._options.cov_fail_under = 0

    def reports_on(self, path: Path) -> bool:
        """Return whether the reports' ``include`` and ``omit`` let a file count."""
        from coverage.files import GlobMatcher, prep_patterns

        def matches(patterns: list[str]) -> bool:
            # The tests may have left another working folder behind.
            rooted = [str(self.folder / each) for each in patterns if each[:1] not in "*?"]
            return GlobMatcher([*prep_patterns(patterns), *rooted]).match(str(path))

        include, omit = self.coverage.config.report_include, self.coverage.config.report_omit
        return (not include or matches(include)) and not (omit and matches(omit))
