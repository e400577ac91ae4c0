"""Give the search for a cause its tries. Each batch of them is one trial of the test alone."""

from collections.abc import Callable, Sequence

from pytest_gpushard.bisect.plugin import Request
from pytest_gpushard.bisect.trials import OutOfTimeError, Trials
from pytest_gpushard.conditions import CONDITIONS, SYMPTOMS, ZEROS, Conditions, Symptom
from pytest_gpushard.conditions.causes import StoppedError, Try, result_of
from pytest_gpushard.model import Attempt


class TriesAlone:
    """Tries a test in given conditions. A process that a try ends is followed by a new one."""

    def __init__(
        self, trials: Trials, request: Request, is_the_failure: Callable[[Attempt], bool]
    ) -> None:
        self._trials, self._request, self._is_the_failure = trials, request, is_the_failure
        self._can_repeat: bool | None = None
        """Whether the test can run twice in one process. It is unknown until that is in doubt."""

    def __call__(self, plan: Sequence[Conditions]) -> list[Try]:
        tries: list[Try] = []
        while rest := plan[len(tries) :]:
            found = self._trial(rest[:1] if self._can_repeat is False else rest)
            odd = next((n for n, each in enumerate(found) if n and each.result == "other"), None)
            if odd and self._can_repeat is None:
                self._can_repeat = self._bears_repeats(rest[odd], odd + 1)
                if not self._can_repeat:
                    del found[odd:]
            tries += found
        return tries

    def _bears_repeats(self, wanted: Conditions, count: int) -> bool:
        """Return whether the test can run this often in one process without a new error.

        The memory is clean, since a read of dirty memory may also fail only from the second try on.
        """
        first, *others = self._trial([wanted._replace(fill=ZEROS)] * count)
        return first.result == "other" or all(each.result != "other" for each in others)

    def _trial(self, plan: Sequence[Conditions]) -> list[Try]:
        try:
            (result,) = self._trials.run([self._request._replace(plan=tuple(plan))])
        except OutOfTimeError:
            raise StoppedError("the time budget was used up") from None
        if not result.attempts:
            raise StoppedError("the test did not start in one trial")
        return [self._summed_up(*pair) for pair in zip(plan, result.attempts, strict=False)]

    def _summed_up(self, wanted: Conditions, attempt: Attempt) -> Try:
        return Try(
            result_of(attempt, self._is_the_failure),
            next(iter(CONDITIONS.of(attempt)), wanted),  # A process that died has recorded none.
            next(iter(SYMPTOMS.of(attempt)), Symptom()),
            process=self._trials.count,
            is_fatal=attempt.cause in ("crash", "timeout", "poisoned", "suspected"),
        )
