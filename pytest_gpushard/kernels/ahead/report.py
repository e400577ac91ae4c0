"""Say what the tests spent on compiling, and what was compiled ahead."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_gpushard.kernels.ahead import COMPILATIONS
from pytest_gpushard.kernels.ahead.kernel_list import KernelLists
from pytest_gpushard.kernels.ahead.pool import CACHED, COMPILED, Result
from pytest_gpushard.merge_api import MergeFeature, Results
from pytest_gpushard.model import Attempt
from pytest_gpushard.support.text import duration, plural


@dataclass
class CompileTally:
    """Adds up the compilations of attempts. A kernel counts once on each shard that needs it."""

    seconds: float = 0.0
    _kernels: set[tuple[int, str]] = field(default_factory=set)
    _not_ready: set[tuple[int, str]] = field(default_factory=set)
    _obstacles: dict[tuple[int, str], str] = field(default_factory=dict)

    @classmethod
    def of(cls, results: Results) -> "CompileTally":
        """Return the tally of a group of shards."""
        tally = cls()
        for shard, attempts in results.attempts_by_shard.items():
            for attempt in attempts:
                if attempt.attachments:
                    tally.add(attempt, shard)
        return tally

    def add(self, attempt: Attempt, shard: int = 1) -> None:
        """Count an attempt."""
        for each in COMPILATIONS.of(attempt):
            self.seconds += each.seconds
            if each.kernel:
                self._kernels.add(kernel := (shard, each.kernel))
                if not each.cached:
                    self._not_ready.add(kernel)
                if each.obstacle:
                    self._obstacles[kernel] = each.obstacle

    @property
    def has_recipes(self) -> bool:
        """Return whether any of the kernels could go into a kernel list."""
        return len(self._kernels) > len(self._obstacles)

    def lines(self) -> Iterator[str]:
        """Yield up to two sentences, or none if no test needed a kernel."""
        if total := len(self._kernels):
            ready = f"{total - len(self._not_ready):,} of {plural(total, 'Triton kernel')}"
            yield f"tests spent {duration(self.seconds)} compiling, with {ready} ready"
        if uncovered := len(self._obstacles):
            share = f"{plural(uncovered, 'kernel')} ({uncovered / total:.0%})"
            yield f"{share} cannot be compiled ahead: {_by_count(self._obstacles.values())}"

    def as_data(self) -> dict[str, Any] | None:
        """Return the figures for JSON, or None if no test needed a kernel."""
        if not self._kernels:
            return None
        return {
            "seconds": round(self.seconds, 3),
            "kernels": len(self._kernels),
            "ready": len(self._kernels) - len(self._not_ready),
            "not_covered": dict(Counter(self._obstacles.values())),
        }


class CompileReport(MergeFeature):
    """Says in a merge what the tests spent on compiling, and keeps the kernel list."""

    artifact = KernelLists()

    def lines(self, results: Results) -> list[str]:
        return [f"{line[0].upper()}{line[1:]}." for line in CompileTally.of(results).lines()]

    def data(self, results: Results) -> dict[str, Any]:
        return {"compiling": CompileTally.of(results).as_data()}


def skipped(results: Iterable[Result]) -> list[Result]:
    """Return the results that left no kernel in the cache."""
    return [each for each in results if each.outcome not in (COMPILED, CACHED)]


def pool_line(results: Collection[Result]) -> str:
    """Return a sentence such as ``compiled 9 kernels ahead, and skipped 1 (1 gone)``."""
    outcomes = Counter(each.outcome for each in results)
    line = f"compiled {plural(outcomes[COMPILED], 'kernel')} ahead"
    if outcomes[CACHED]:
        line += f", found {outcomes[CACHED]:,} in the cache"
    if reasons := [each.outcome for each in skipped(results)]:
        line += f", and skipped {len(reasons):,} ({_by_count(reasons)})"
    return line


def _by_count(reasons: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in Counter(reasons).most_common())
