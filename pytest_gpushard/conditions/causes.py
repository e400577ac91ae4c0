"""Find why a test fails by itself, by varying one thing at a time. This does no I/O.

A cause is named only after a *contrast*: in one process, the test takes turns in two conditions
that differ in that one thing, and always fails in the first and always passes in the second.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from random import Random
from typing import Literal, NamedTuple

from pytest_gpushard.conditions import DIRT, ZEROS, Conditions, Cure, Symptom
from pytest_gpushard.conditions.seeds import seed_from
from pytest_gpushard.kernels.autotune.steering import Choice
from pytest_gpushard.model import Attempt, Explanation
from pytest_gpushard.support.chance import Tally, by_chance

Result = Literal["passed", "failed", "other"]
"""``failed`` is the failure in question. Another failure, or a skip, is ``other``."""

_SAME = 12
"""The tries in the same conditions that tell whether the outcome is steady."""
_SEEDS = 30
_RARE = 60
"""The tries that a failure gets to show itself."""
_TURNS = "BAABABBAABBABAAB"
"""The order of a contrast. No test that fails every second or third time follows it.

The side that should pass begins, since the first try in a process may hide a bug: it compiles, and
has no free GPU memory to fill yet.
"""
_MAX_CONFIGS = 12
_CHANCE = 0.02
_SPREAD = 1.5
"""Errors differ by more than rounding if the largest is this many times the smallest."""
_CURES: dict[Cure, str] = {
    "deterministic": "deterministic algorithms",
    "blocking": "blocking launches",
}


class Try(NamedTuple):
    """Says how one try went."""

    result: Result
    conditions: Conditions
    """What it really ran with."""
    symptom: Symptom = Symptom()
    process: int = 0
    """Tries with the same number ran in one process."""
    is_fatal: bool = False
    """It ended its process, or that one's use of the GPU."""


def result_of(attempt: Attempt, is_the_failure: Callable[[Attempt], bool]) -> Result:
    """Return what an attempt counts as in the search."""
    if attempt.passed:
        return "passed"
    return "failed" if is_the_failure(attempt) else "other"


Run = Callable[[Sequence[Conditions]], Sequence[Try]]
"""It tries the test once in each of the conditions, in one process where it can."""


class StoppedError(Exception):
    """No further try can be made. The text completes "The search stopped, since ..."."""


class CauseSearch:
    """Finds the cause of one failure."""

    def __init__(self, run: Run) -> None:
        self.has_recurred = False
        """Whether the test has failed again in the very conditions that were recorded."""
        self.was_stopped = False
        self._run_tries = run
        self._history: list[tuple[Conditions, Try]] = []
        self._tried: list[str] = []

    def explain(self, recorded: Conditions, *, is_thorough: bool = True) -> Explanation:
        """Return the cause. Unless ``is_thorough``, give up if no failure shows at once."""
        try:
            found = self._explain(recorded, is_thorough=is_thorough)
        except StoppedError as reason:
            self._tried.append(f"The search stopped, since {reason}.")
            found, self.was_stopped = None, True
        return found or Explanation("unknown", tuple(self._tried))

    def has_seen(self, result: Result) -> bool:
        """Return whether any try so far has had this result."""
        return any(each.result == result for _, each in self._history)

    def _explain(self, recorded: Conditions, *, is_thorough: bool) -> Explanation | None:
        first, *dirty = self._run([recorded, *(recorded._replace(fill=each) for each in DIRT)])
        self.has_recurred = first.result == "failed"
        if not is_thorough and all(each.result == "passed" for each in (first, *dirty)):
            return None
        found = self._from(_pinned(recorded, first))
        if found or self.has_seen("failed") or not is_thorough:
            return found
        # The record may lack what mattered, or this machine may differ. Look as `stress` does.
        plan = [recorded._replace(configs=(), turn=n, seed=seed_from(n)) for n in range(_RARE)]
        tries = self._run(plan)
        for wanted, each in zip(plan, tries, strict=True):
            if each.result == "failed":
                self._tried = ["It failed again only in other conditions than those recorded."]
                return self._from(_pinned(wanted, each))
        self._tried.append(f"It failed {_share(tries)} with other seeds and configs.")
        return None

    def _from(self, pinned: Conditions) -> Explanation | None:
        zeros = pinned._replace(fill=ZEROS)
        tries = self._run([zeros] * _SAME)
        can_fill = any(each.conditions.fill is not None for each in tries)
        found = None
        if _all(tries, "failed"):
            self._tried.append(f"It failed all {_SAME} tries with the same random state.")
            found = self._seed_or_config(zeros, tries) or self._race_always_lost(zeros, tries)
            found = found or (self._error_follows_memory(zeros) if can_fill else None)
        elif _all(tries, "passed"):
            found = self._dirty_memory(zeros) if can_fill else None
            if not found:
                # To fill memory takes time, which may hide a race.
                plan = [zeros, zeros._replace(fill=None)] if can_fill else [zeros]
                tries = [*tries, *self._run(plan * _RARE)]
        elif _all(tries, "other"):
            found = self._error_follows_memory(zeros) if can_fill else None
        elif not self._varying():
            tries = [*tries, *self._run([zeros] * _SAME)]
        if not _all(tries, "failed"):
            self._tried.append(f"It failed {_share(tries)} with the same random state.")
        if len({each.symptom.seeds for each in tries}) > _SAME // 2:
            self._tried.append("It sets other seeds each time, as from the clock.")
        return found or self._race()

    # Seeds and configs

    def _seed_or_config(self, bad: Conditions, tries: Sequence[Try]) -> Explanation | None:
        """Vary the seed and the configs. If either makes the test pass, see which matters more."""
        good, config = self._wrong_configs(bad)
        is_random = bad.generators or bad.fixtures or any(each.symptom.seeds for each in tries)
        if not is_random:
            self._tried.append("It uses no random generator of Python, NumPy or torch.")
            return config
        seeds = [bad._replace(seed=seed_from(bad.seed, n)) for n in range(_SEEDS)]
        others = self._run(seeds)
        lucky = next((s for s, t in zip(seeds, others, strict=True) if t.result == "passed"), None)
        if lucky is None or not self._contrast(bad, lucky):
            self._tried.append(f"It failed {_share(others)} with other seeds.")
            return config
        if config:
            with_good = self._run([each._replace(configs=good.configs) for each in seeds])
            if by_chance(_tally(others), _tally(with_good)) < _CHANCE:
                return config
        evidence = [
            f"It failed all {_SAME} tries with one random state, "
            f"and {_share(others)} with other seeds.",
            *_tolerance(tries[0], [*tries, *others]),
        ]
        if config:
            evidence.append("With that state it passes under another autotune config.")
        return Explanation("seed", tuple(evidence))

    def _wrong_configs(self, bad: Conditions) -> tuple[Conditions, Explanation | None]:
        """Return conditions with configs that pass, and name the configs that fail."""
        most = min(max((len(each.others) for each in bad.configs), default=0), _MAX_CONFIGS)
        if not most:
            return bad, None
        plan = [bad._replace(configs=_other_configs(bad.configs, n)) for n in range(most)]
        passed = [each for each in self._run(plan) if each.result == "passed"]
        good = bad._replace(configs=passed[0].conditions.configs) if passed else bad
        if not passed or not self._contrast(bad, good):
            self._tried.append(f"It failed with {most - len(passed)} of {most} other configs.")
            return bad, None
        suspects = list(dict.fromkeys((each.kernel, each.config) for each in bad.configs))
        if len(suspects) > 1:  # Put them back one by one. A later entry outweighs an earlier one.
            plan = [
                good._replace(
                    configs=(*good.configs, *(c for c in bad.configs if (c.kernel, c.config) == it))
                )
                for it in suspects
            ]
            results = zip(suspects, self._run(plan), strict=True)
            suspects = [it for it, each in results if each.result == "failed"] or suspects
        evidence = [f"It fails when {kernel} runs with {config}." for kernel, config in suspects]
        evidence.append(f"It passed with {len(passed)} of {most} other choices of configs.")
        return good, Explanation("autotune-config", tuple(evidence))

    # Memory

    def _dirty_memory(self, zeros: Conditions) -> Explanation | None:
        plan = [zeros._replace(fill=each) for each in DIRT]
        _, *tries = self._run([zeros, *plan])  # The first try leaves free memory to fill.
        for (byte, name), dirty, each in zip(DIRT.items(), plan, tries, strict=True):
            # NaN may fail the test at another line than the recorded leftovers did.
            if each.result != "passed" and self._contrast(dirty, zeros, in_any_way=True):
                evidence = (
                    f"It fails when free and new memory holds {name} (bytes of 0x{byte:X}), "
                    "and passes when it holds zeros.",
                    "Look for a torch.empty that is read, or a read past the end of a tensor.",
                )
                return Explanation("uninitialized-memory", evidence)
        self._tried.append("To fill free and new memory with NaN did not make it fail every time.")
        return None

    def _error_follows_memory(self, zeros: Conditions) -> Explanation | None:
        """Notice an unwritten result, which is right only if the memory has held it before."""
        sides = self._take_turns(zeros._replace(fill=next(iter(DIRT))), zeros)
        with_nan, with_zeros = ({each.symptom.error for each in side} for side in sides)
        follows = len(with_nan) == len(with_zeros) == 1 and with_nan != with_zeros
        if follows and "" not in with_nan and any(_all(side, "failed") for side in sides):
            evidence = (
                "Its error is one when free and new memory holds NaN, and another with zeros.",
                "Look for a part of a torch.empty that nothing writes.",
            )
            return Explanation("uninitialized-memory", evidence)
        self._tried.append("Its error does not follow what free and new memory holds.")
        return None

    # Races

    def _race_always_lost(self, bad: Conditions, tries: Sequence[Try]) -> Explanation | None:
        plan = [bad._replace(cure=cure) for cure in _CURES]
        evidence, is_cured = [], False
        for cured, each in zip(plan, self._run(plan), strict=True):
            if each.conditions.cure and each.result == "other":
                evidence.append(_effect(cured.cure, helps=None))
            elif each.conditions.cure:
                helps = each.result == "passed" and self._contrast(bad, cured)
                evidence.append(_effect(cured.cure, helps=helps))
                is_cured |= helps
        # The first try may differ, as it sets things up.
        symptoms = [each.symptom for each in tries[1:] if each.process == tries[0].process]
        errors = [each.excess.needed_atol for each in symptoms if each.excess]
        has_same_seeds = len({each.seeds for each in symptoms}) == 1
        if has_same_seeds and _scatter(errors):
            low, high = min(errors), max(errors)
            first = (
                f"With the same random state, its error varied from {low:.2g} to {high:.2g}. "
                "That is a race, unless the test changes a global that it reads."
            )
            return Explanation("nondeterministic", (first, *evidence))
        if is_cured:
            first = f"It failed all {_SAME} tries as it is, and passed with a remedy for races."
            return Explanation("nondeterministic", (first, *evidence))
        self._tried += evidence
        return None

    def _race(self) -> Explanation | None:
        if (wanted := self._varying()) is None:
            return None
        tries = self._tries_in(wanted)
        if any(each.symptom.is_out_of_memory for each in tries if each.result == "failed"):
            self._tried.append("It runs out of GPU memory only at times, so look at other jobs.")
            return None
        first = f"With the same random state and configs, it failed {_share(tries)}."
        # Enough tries for about ten failures, so that none at all is no accident.
        count = min(math.ceil(10 / _tally(tries).rate), 2 * _RARE)
        try:
            effects = list(self._effects_of_cures(wanted, count))
        except StoppedError as reason:
            effects = [f"No remedy was tried, since {reason}."]
        return Explanation("nondeterministic", (first, *effects))

    def _effects_of_cures(self, wanted: Conditions, count: int) -> Iterator[str]:
        probes = self._run([wanted._replace(cure=cure) for cure in _CURES])
        cures = [each.conditions.cure for each in probes if each.conditions.cure]
        if not cures:
            return
        plan = [wanted, *(wanted._replace(cure=cure) for cure in cures)] * count
        Random(0).shuffle(plan)  # A test that fails every second time would follow a regular order.
        tries: defaultdict[Cure, list[Try]] = defaultdict(list)
        for conditions, each in zip(plan, self._run(plan), strict=True):
            tries[conditions.cure].append(each)
        for cure in cures:
            plain, cured = tries[wanted.cure], tries[cure]
            if _tally(cured).failures:
                yield _effect(cure, helps=False)
            elif _all(cured, "passed") and by_chance(_tally(plain), _tally(cured)) < _CHANCE:
                yield _effect(cure, helps=True)
            else:
                yield _effect(cure, helps=None)

    def _varying(self) -> Conditions | None:
        """Return conditions in which the test has gone from a pass to the failure, and back.

        Each step must be within one process, and with the same seeds. So a test that fails only
        the first time, or every time but that, or by data from its import, does not qualify.
        """
        seen: list[Conditions] = []
        for wanted, each in self._history:
            if each.result == "failed" and wanted not in seen:
                seen.append(wanted)
                steps = {
                    (before.result, after.result)
                    for before, after in pairwise(self._tries_in(wanted))
                    if before.is_fatal or _are_alike(before, after)
                }
                if {("passed", "failed"), ("failed", "passed")} <= steps:
                    return wanted
        return None

    # Tries

    def _run(self, plan: Sequence[Conditions]) -> Sequence[Try]:
        tries = self._run_tries(plan)
        self._history += zip(plan, tries, strict=True)
        return tries

    def _tries_in(self, conditions: Conditions) -> list[Try]:
        return [each for wanted, each in self._history if wanted == conditions]

    def _take_turns(self, first: Conditions, second: Conditions) -> tuple[list[Try], list[Try]]:
        tries = self._run([first if turn == "A" else second for turn in _TURNS])
        sides: dict[str, list[Try]] = {"A": [], "B": []}
        for turn, each in zip(_TURNS, tries, strict=True):
            sides[turn].append(each)
        return sides["A"], sides["B"]

    def _contrast(self, bad: Conditions, good: Conditions, *, in_any_way: bool = False) -> bool:
        bad_tries, good_tries = self._take_turns(bad, good)
        wanted = ("failed", "other") if in_any_way else ("failed",)
        return all(each.result in wanted for each in bad_tries) and _all(good_tries, "passed")


def _pinned(wanted: Conditions, first: Try) -> Conditions:
    """Return the conditions with all that they left open fixed as it was in one try."""
    seen = first.conditions
    return wanted._replace(
        generators={**seen.generators, **wanted.generators},
        fixtures={**seen.fixtures, **wanted.fixtures},
        configs=seen.configs or wanted.configs,
    )


def _other_configs(choices: Iterable[Choice], number: int) -> tuple[Choice, ...]:
    return tuple(
        each._replace(config=each.others[number % len(each.others)]) if each.others else each
        for each in choices
    )


def _tolerance(first: Try, tries: Sequence[Try]) -> Iterator[str]:
    if (excess := first.symptom.excess) is None:
        return
    given = f"rtol={excess.rtol:g}, atol={excess.atol:g}"
    if excess.share:
        yield f"Its error is {excess.share:.3g} times the tolerance ({given})."
    alike = (each.symptom.excess for each in tries if each.result == "failed")
    needed = [each.needed_atol if each and each[:2] == excess[:2] else math.inf for each in alike]
    if math.isfinite(most := max(needed)):
        unit = 10 ** (math.floor(math.log10(most)) - 1)  # Round up to two digits.
        atol = (math.floor(most / unit) + 1) * unit
        yield f"That comparison would have passed in all these tries with atol={atol:.2g}."


def _scatter(errors: Sequence[float]) -> bool:
    """Return whether errors differ at random, unlike those of a sum that each try adds to."""
    steps = [after - before for before, after in pairwise(errors)]
    if all(each > 0 for each in steps) or all(each < 0 for each in steps):
        return False
    return max(errors) > _SPREAD * min(errors)


def _effect(cure: Cure, *, helps: bool | None) -> str:
    if helps is None:
        return f"Whether {_CURES[cure]} fix it could not be told."
    return f"{_CURES[cure].capitalize()} {'fix' if helps else 'do not fix'} it."


def _are_alike(before: Try, after: Try) -> bool:
    has_same_seeds = before.symptom.seeds == after.symptom.seeds
    return before.process == after.process and (has_same_seeds or after.is_fatal)


def _all(tries: Iterable[Try], result: Result) -> bool:
    return all(each.result == result for each in tries)


def _tally(tries: Sequence[Try]) -> Tally:
    return Tally(sum(each.result == "failed" for each in tries), len(tries))


def _share(tries: Sequence[Try]) -> str:
    share = f"{_tally(tries).failures} of {len(tries)} tries"
    if others := sum(each.result == "other" for each in tries):
        return f"{share} (not counting {others} that failed otherwise or were skipped)"
    return share
