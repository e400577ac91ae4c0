"""Sum up where the time of a group of shards went, for the merge's reports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_gpushard.model import Receipt
from pytest_gpushard.support.text import duration
from pytest_gpushard.time_spent.advice import Advice, best_advice
from pytest_gpushard.time_spent.split import Split

_LABELS = {"startup": "start-up"}
_PARTS = ("startup", "compiling", "tuning", "fixtures", "tests", "idle")
_WITHIN_TESTS = ("compiling", "tuning", "fixtures")
_LEAST_WALL_SECONDS = 10.0
"""The terminal and the step summary say nothing of a shorter run."""


@dataclass(frozen=True)
class TimeSpent:
    """Holds the workers' time over all attempts of all shards."""

    parts: Mapping[str, float | None]
    """In seconds. An unknown part is None, and its time is within ``tests``."""
    gpu_busy: float | None
    has_gpu: bool
    advice: Advice | None
    longest_wall: float

    @classmethod
    def of(cls, latest: Sequence[Receipt], earlier: Sequence[Receipt]) -> "TimeSpent":
        """Sum up each shard's latest receipt, and those that it replaced."""
        splits = [Split(each) for each in (*latest, *earlier)]
        each_parts = [each.parts for each in splits]
        known = {name: sum(each[name] for each in each_parts) for name in _PARTS}
        parts: dict[str, float | None] = dict(known)
        if not all(each.is_measured for each in splits):
            parts |= dict.fromkeys(_WITHIN_TESTS)
            parts["tests"] = sum(known[name] for name in ("tests", *_WITHIN_TESTS))
        has_all_shards = bool(latest) and len(latest) == latest[0].header.group.num_shards
        return cls(
            parts,
            gpu_busy=_gpu_busy(splits),
            has_gpu=any(each.receipt.header.device for each in splits),
            advice=best_advice(splits[: len(latest)]) if has_all_shards else None,
            longest_wall=max((each.wall for each in splits), default=0.0),
        )

    @property
    def seconds(self) -> float:
        """Return the workers' whole time."""
        return sum(each or 0.0 for each in self.parts.values())

    @property
    def rows(self) -> list[tuple[str, str, float | None]]:
        """Return each part's name, label and seconds."""
        return [(name, _LABELS.get(name, name), each) for name, each in self.parts.items()]

    @property
    def gpu_note(self) -> str:
        """Return a sentence on the GPUs, or "" if the run had none."""
        if self.gpu_busy is not None:
            return f"The GPU was busy for {self.percent(self.gpu_busy, 1)} of the run."
        return "The GPU's busy share is unknown." if self.has_gpu else ""

    @staticmethod
    def percent(part: float, whole: float) -> str:
        """Return a share as text. Only nothing at all is 0%."""
        share = part / whole if whole else 0
        return "<1%" if 0 < share < 0.01 else f"{share:.0%}"

    def lines(self) -> Iterator[str]:
        """Yield up to three sentences, or none for a short run."""
        if self.longest_wall < _LEAST_WALL_SECONDS:
            return
        shares = (
            f"{label} {'unknown' if each is None else self.percent(each, self.seconds)}"
            for _, label, each in self.rows
            if each != 0
        )
        yield f"Workers' time, {duration(self.seconds)}: {', '.join(shares)}."
        if self.gpu_note:
            yield self.gpu_note
        if self.advice:
            yield self.advice.text

    def as_data(self) -> dict[str, Any]:
        """Return the figures for JSON."""
        return {
            "seconds": round(self.seconds, 3),
            "parts": {name: each and round(each, 3) for name, each in self.parts.items()},
            "gpu_busy": self.gpu_busy,
            "advice": self.advice and self.advice._asdict(),
        }


def _gpu_busy(splits: Sequence[Split]) -> float | None:
    """Return the mean over the time of the receipts that have a figure."""
    known = [
        (usage.gpu_busy, each.wall)
        for each in splits
        if (usage := each.receipt.usage) and usage.gpu_busy is not None and 0 <= usage.gpu_busy <= 1
    ]
    wall = sum(seconds for _, seconds in known)
    return round(sum(share * seconds for share, seconds in known) / wall, 4) if wall else None
