"""Decide from trials what makes a test fail. This does no I/O.

A *step* is something that happened before the victim in its process: a test, named by its key, or
the import of a file, named by its path. A trial runs some steps and then the victim.

The victim may also fail at random, so no single trial proves anything. The search first trusts each
trial, which is quick. It then checks its answer against the victim alone, with enough trials to
rule out chance. If that check fails, it searches again and repeats each trial more often.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Literal

from pytest_gpushard.keys import split_key
from pytest_gpushard.support.chance import Tally, by_chance

Steps = tuple[str, ...]
Verdict = Literal["polluted", "fails-alone", "flaky-alone", "not-reproduced"]

_ROUNDS = ((3, 1, 1.0), (12, 3, 4.0), (30, 10, 7.0))
"""The trials alone, the trials of all steps, and the weight that each answer then needs."""
_CHANCE = 0.0003
"""A culprit is named only if chance alone would give its failures less often than this."""
_BATCH = 7
_MAX_TRIALS = 30


class Search:
    """Finds the verdict on one victim. If it is interrupted, its attributes tell how far it got.

    ``run`` makes one trial of each list of steps, and returns whether the victim failed in it as it
    did in the recorded run. It makes ``width`` trials at once.
    """

    def __init__(
        self,
        victim: str,
        steps: Steps,
        run: Callable[[Sequence[Steps]], list[bool]],
        width: int = 1,
    ) -> None:
        self.tallies: defaultdict[Steps, Tally] = defaultdict(Tally)
        self.suspects: Steps | None = None
        """The fewest steps after which the victim seems to fail."""
        self._victim_file = split_key(victim)[0]
        self._steps = steps
        self._places = {step: place for place, step in enumerate(steps)}
        self._run = run
        self._width = width
        self._evidence = 0.0

    @property
    def alone(self) -> Tally:
        """The trials of the victim with nothing before it."""
        return self.tallies[()]

    def verdict(self) -> Verdict:
        """Search, and return the verdict. For ``polluted``, ``suspects`` are the polluters."""
        alone, after_all = self.alone, self.tallies[self._steps]
        for number, (alone_trials, full_trials, self._evidence) in enumerate(_ROUNDS):
            self._repeat([()] * (alone_trials - alone.trials))
            if alone.failures == alone.trials:
                if number:  # The first round has too few trials to rule out chance.
                    return "fails-alone"
                continue
            # A trial of all steps may be long, so a failure that never shows gets only a few.
            if number < 2 or alone.failures or after_all.failures:
                self._repeat([self._steps] * (full_trials - after_all.trials))
            is_worse = by_chance(after_all, alone) <= (0.1 if number else 0.25)
            if is_worse and self._steps and self._find_polluters():
                return "polluted"
            self.suspects = None
        return "flaky-alone" if alone.failures else "not-reproduced"

    def _find_polluters(self) -> bool:
        self.suspects = self._steps
        found = self._one_culprit() or self._together((), self.suspects)
        if not self._is_proved(found):
            return False
        self.suspects = found
        for step in found:
            others = tuple(each for each in self.suspects if each != step)
            file, name = split_key(step)
            if others and self._is_proved(others):
                self.suspects = others
            elif name and file != self._victim_file:
                # The test may be innocent, and only have brought its file along.
                imported = tuple(file if each == step else each for each in self.suspects)
                if self._first_failing([imported]) and self._is_proved(imported):
                    self.suspects = tuple(dict.fromkeys(imported))
        return True

    def _one_culprit(self) -> Steps | None:
        """Search as if one step were to blame. Then the last part needs no trial of its own."""
        steps = self._steps
        while len(steps) > 1:
            *tried, last = _split(steps, self._width + 1)
            if failing := self._first_failing(tried):
                self.suspects = failing
            steps = failing or last
        return self._first_failing([steps])

    def _together(self, kept: Steps, steps: Steps) -> Steps:
        """Return the fewest of ``steps`` that make the victim fail beside ``kept``."""
        if len(steps) == 1:
            return steps
        first, second = _split(steps, 2)
        halves = {self._in_order(kept + half): half for half in (first, second)}
        if failing := self._first_failing(halves):
            self.suspects = min(failing, self.suspects or failing, key=len)
            return self._together(kept, halves[failing])
        needed = self._together(kept + second, first)
        return needed + self._together(kept + needed, second)

    def _first_failing(self, candidates: Iterable[Steps]) -> Steps | None:
        """Return the first candidate that behaves like all steps, and not like the victim alone."""
        open_ones = list(candidates)
        while True:
            weights = {steps: self._weight(self.tallies[steps]) for steps in open_ones}
            if failing := [steps for steps in open_ones if weights[steps] >= self._evidence]:
                return failing[0]
            open_ones = [
                steps
                for steps in open_ones
                if weights[steps] > -self._evidence and self.tallies[steps].trials < _MAX_TRIALS
            ]
            if not open_ones:
                return None
            self._repeat(open_ones[: self._width])

    def _weight(self, tally: Tally) -> float:
        """Return the logarithm of how much likelier pollution makes these trials."""
        high, low = self.tallies[self._steps].likely_rate, self.alone.likely_rate
        passes = tally.trials - tally.failures
        return tally.failures * math.log(high / low) + passes * math.log((1 - high) / (1 - low))

    def _is_proved(self, steps: Steps) -> bool:
        """Return whether new trials show that these steps make the victim fail more often."""
        fresh = Tally()
        while fresh.trials < _MAX_TRIALS:
            fresh.failures += sum(self._repeat([steps] * _BATCH))
            fresh.trials += _BATCH
            self._repeat([()] * (fresh.trials - self.alone.trials))
            chance = by_chance(fresh, self.alone)
            if chance < _CHANCE or chance > 0.5:
                return chance < _CHANCE
        return False

    def _repeat(self, trials: Sequence[Steps]) -> list[bool]:
        results = []
        for start in range(0, len(trials), self._width):
            batch = trials[start : start + self._width]
            for steps, has_failed in zip(batch, self._run(batch), strict=True):
                self.tallies[steps].failures += has_failed
                self.tallies[steps].trials += 1
                results.append(has_failed)
        return results

    def _in_order(self, steps: Steps) -> Steps:
        return tuple(sorted(steps, key=self._places.__getitem__))


def _split(steps: Steps, parts: int) -> list[Steps]:
    parts = min(parts, len(steps))
    ends = [len(steps) * part // parts for part in range(parts + 1)]
    return [steps[start:end] for start, end in pairwise(ends)]
