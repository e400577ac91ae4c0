"""Feed tests of known flake rates through the history and triage, and count the verdicts.

Each row has 200 tests, whose attempts fail independently. The suite runs 168 times, once an hour,
each time on a new commit and with --reruns 2. In 1% of a test's runs, its first attempt fails
because of another test. No fault fails a whole job.

Triage runs every six hours with the default thresholds, but without its limit on disabling many
tests at once. Every test is then disabled, and rerun 50 times on each of seven nights.
"""

import math
import random
import statistics
from collections.abc import Callable, Iterator

from common import check_targets, print_table, scratch_project

from pytest_gpushard.disabled.triage import DAY, HOUR, Listed, Thresholds, gather, propose
from pytest_gpushard.flaky.ranking import rank_flaky
from pytest_gpushard.history import History, open_history
from pytest_gpushard.model import RERUN_DISABLED, Attempt, Group, Header, Origin, Receipt

TESTS, RUNS, TRIES, REPEATS = 200, 168, 3, 50
VICTIM_RATE = 0.01
RATES = {f"fails {rate:.1%}": rate for rate in (0.005, 0.02, 0.05, 0.2, 0.5)}
SOUND: dict[str, Callable[[int], float]] = {
    "healthy": lambda _: 0.0,
    "broken": lambda _: 1.0,
    "broken for 10 commits": lambda run: float(50 <= run < 60),
}
KEYS = {kind: [f"{kind}::{n}" for n in range(TESTS)] for kind in [*RATES, *SOUND]}


def chance(kind: str, run: int) -> float:
    return RATES[kind] if kind in RATES else SOUND[kind](run)


def retried(key: str, rate: float, rng: random.Random) -> Iterator[Attempt]:
    if rng.random() < VICTIM_RATE:
        yield Attempt(key, "failed", final=False, cause="oom")
    for number in range(1, TRIES + 1):
        if rng.random() >= rate:
            yield Attempt(key, "passed", number=number)
            return
        yield Attempt(key, "failed", number=number, final=number == TRIES)


def add(history: History, started: float, attempts: list[Attempt], mode: str = "normal") -> None:
    header = Header(str(started), started, 1, Group(mode=mode), Origin(str(started), "main"))
    history.add([Receipt(header, attempts=attempts)])


def hourly_runs(history: History, rng: random.Random) -> set[str]:
    """Run a week of commits, and return what triage, run every six hours, would disable."""
    disabled: set[str] = set()
    for run in range(1, RUNS + 1):
        rates = {key: chance(kind, run) for kind in KEYS for key in KEYS[kind]}
        now = run * HOUR
        add(history, now, [each for key in rates for each in retried(key, rates[key], rng)])
        if run % 6 == 0:
            evidence = gather(history, since=now - 5 * HOUR)
            proposals = propose(evidence, lambda _: None, Thresholds(), now)
            disabled.update(each.key for each in proposals.disable)
    return disabled


def nightly_runs(history: History, rng: random.Random) -> set[str]:
    """List every test, rerun it for seven nights, and return what triage would enable."""
    for night in range(20, 27):
        attempts = [
            Attempt(key, "failed" if rng.random() < chance(kind, RUNS) else "passed")
            for kind in KEYS
            for key in KEYS[kind]
            for _ in range(REPEATS)
        ]
        add(history, night * DAY, attempts, RERUN_DISABLED)
    evidence = gather(history, since=Thresholds().since(27 * DAY))
    return {each.test for each in propose(evidence, Listed, Thresholds(), 27 * DAY).enable}


def main() -> None:
    rng = random.Random(0)
    with scratch_project() as folder, open_history(folder / "history.db") as history:
        disabled = hourly_runs(history, rng)
        flaky = {each.key: each for each in rank_flaky(history)["default"]}
        sightings = gather(history, since=0).sightings
        enabled = nightly_runs(history, rng)
    first_run = {each.key: each.started / HOUR for each in reversed(sightings)}
    rows = []
    for kind, keys in KEYS.items():
        median = statistics.median(first_run.get(key, math.inf) for key in keys)
        intervals = [flaky[key].interval for key in keys if key in flaky]
        held = [low <= chance(kind, RUNS) <= high for low, high in intervals]
        shares = [f"{sum(key in each for key in keys) / TESTS:.1%}" for each in (disabled, enabled)]
        caught = [f"{len(held) / TESTS:.1%}", f"{median:.0f}" if median < math.inf else "-"]
        rows.append([kind, *caught, f"{statistics.mean(held):.0%}" if held else "-", *shares])
    headings = ["test", "called flaky", "median runs until then", "interval holds the rate"]
    print_table([*headings, "proposed to disable", "proposed to enable"], rows)
    sound = {key for kind in SOUND for key in KEYS[kind]}
    check_targets({"no healthy or broken test is called flaky": sound.isdisjoint(flaky)})


if __name__ == "__main__":
    main()
