"""Deal named benchmarks out to runners."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean

from pytest_gpushard.keys import join_key
from pytest_gpushard.model import TimingTable


def recorded_seconds(names: Sequence[str], table: TimingTable) -> dict[str, float]:
    """The time of the tests whose id has a name as a whole word, or as ``test_NAME``."""
    either = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    word = re.compile(rf"(?<!\w)(?:test_)?({either})(?!\w)")
    seconds: defaultdict[str, float] = defaultdict(float)
    for path, file in table.files.items():
        for test, each in (*file.tests.items(), *file.totals.items()):
            # A parameter says more about a test than its function or file does.
            if found := word.findall(join_key(path, test)):
                seconds[found[-1]] += each
    return dict(seconds)


def deal(names: Sequence[str], runners: int, seconds: Mapping[str, float]) -> list[list[str]]:
    """Longest first, each to the idlest runner. With no times at all, that is round robin."""
    typical = mean(seconds.values()) if seconds else 1.0
    jobs: list[list[str]] = [[] for _ in range(min(len(names), runners))]
    loads = [0.0] * len(jobs)
    for name in sorted(names, key=lambda name: -seconds.get(name, typical)):
        idlest = min(range(len(jobs)), key=lambda job: (loads[job], len(jobs[job])))
        jobs[idlest].append(name)
        loads[idlest] += seconds.get(name, typical)
    places = {name: place for place, name in enumerate(names)}
    return [sorted(job, key=places.__getitem__) for job in jobs]
