"""Search for the cause of one failure with real trials, and gather what the user needs to know."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpushard.bisect.cause import TriesAlone
from pytest_gpushard.bisect.failure import Failure
from pytest_gpushard.bisect.leftovers import without_leftovers
from pytest_gpushard.bisect.plugin import FILE, Request, State, changes
from pytest_gpushard.bisect.search import Search, Steps
from pytest_gpushard.bisect.trials import OutOfTimeError, Result, Trials
from pytest_gpushard.conditions import CONDITIONS, Conditions
from pytest_gpushard.conditions.causes import CauseSearch
from pytest_gpushard.conditions.sameness import is_same_failure
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import devices_in, model_names
from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.model import DEFAULT_CONFIG, Attempt, FlakeCause
from pytest_gpushard.modes import STRESS
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.chance import Tally
from pytest_gpushard.support.ci_env import detect_origin, platform_name
from pytest_gpushard.support.commands import reproduction
from pytest_gpushard.support.files import content_digest
from pytest_gpushard.support.secrets import MASK
from pytest_gpushard.support.text import plural

UNFINISHED = "unfinished"
_COMMAND_TRIES = 3
_MAX_EXAMPLE = 120


@dataclass
class Diagnosis:
    """What is known about a failure. The fields are the keys of ``--json``."""

    test: str
    verdict: str
    alone: Tally
    after_all: Tally
    """The trials of everything that came before the test in its process."""
    trials: int
    polluters: Sequence[str] = ()
    after_polluters: Tally | None = None
    suspects: Sequence[str] = ()
    """In an unfinished search, the fewest steps after which the test was seen to fail."""
    changed: dict[str, tuple[str, str]] = field(default_factory=dict)
    differences: Sequence[str] = ()
    command: str = ""
    hash_seed: int | None = None
    """The ``PYTHONHASHSEED`` of all trials."""
    leftovers: Sequence[str] = ()
    """Files that a run has changed in the checkout, so that the test now fails alone."""
    cause: FlakeCause | None = None
    """What makes it fail at random. With another verdict, it is given only if one was found."""
    evidence: Sequence[str] = ()


class Investigation:
    """Connects the searches with the trials.

    ``on_trials`` hears of each batch as it starts. There None stands for the search for a cause.
    """

    def __init__(
        self,
        failure: Failure,
        settings: Settings,
        trials: Trials,
        width: int,
        on_trials: Callable[[Sequence[Steps | None]], None],
    ) -> None:
        self._failure = failure
        self._settings = settings
        self._trials = trials
        self._on_trials = on_trials
        self._victim = failure.attempt.key
        self._width = width
        self._is_stress = failure.receipt.header.group.mode == STRESS.name
        self._recorded = next(iter(CONDITIONS.of(failure.attempt)), Conditions())
        self._search = Search(self._victim, failure.steps, self._try, width)
        file = split_key(self._victim)[0]
        recorded = failure.receipt.sources.get(file)
        self._is_same_source = recorded in (None, content_digest(settings.root / file))
        self._states: defaultdict[Steps, list[State]] = defaultdict(list)
        self._other_outcomes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._shuffles = False

    def diagnose(self) -> Diagnosis:
        """Search until there is a verdict, the time is up or the user interrupts."""
        search = self._search
        found = Diagnosis(
            self._victim, UNFINISHED, search.alone, search.tallies[self._failure.steps], 0
        )
        try:
            # Plain trials lack what stress has varied, so they would pass, and slowly.
            if self._is_stress and self._find_cause(found, "flaky-alone", needs_cause=True):
                return found
            found.verdict = search.verdict()
            if found.verdict == "fails-alone":
                search = self._search_without_leftovers(found) or search
            if found.verdict == "not-reproduced":
                found.differences = list(self._differences())
            elif found.verdict == "polluted":
                assert search.suspects
                found.polluters = polluters = search.suspects
                found.after_polluters = search.tallies[polluters]
                found.changed = changes(self._states[()], self._states[polluters])
                found.command = reproduction(self._failure.receipt, self._failure.attempt).command
                found.command = self._checked_command(polluters) or found.command
            else:
                found.command = shlex.join(["pytest", *self._short_arguments(())])
            if self._may_have_cause(found.verdict):
                self._find_cause(found, found.verdict, needs_cause=found.verdict != "flaky-alone")
        except (OutOfTimeError, KeyboardInterrupt):
            found.suspects = () if found.polluters else search.suspects or ()
        finally:
            found.trials, found.hash_seed = self._trials.count, self._trials.hash_seed
        return found

    def _may_have_cause(self, verdict: str) -> bool:
        if self._is_stress:  # That search has been made.
            return verdict == "flaky-alone"
        header = self._failure.receipt.header
        if not header.group.mode_rules.counts_flakes:
            return False
        # On a GPU, the same wrong config may win every time, or a race be lost every time.
        return verdict != "fails-alone" or bool(header.device or self._recorded.configs)

    def _find_cause(self, found: Diagnosis, verdict: str, *, needs_cause: bool) -> bool:
        """Vary the conditions of the test alone, and return whether that has added to ``found``."""
        self._on_trials([None])
        search = CauseSearch(TriesAlone(self._trials, self._request(()), self._is_like))
        explanation = search.explain(self._recorded, is_thorough=verdict != "polluted")
        if needs_cause and explanation.cause == "unknown":
            return False
        found.cause, found.evidence = explanation
        if verdict == "polluted":  # The earlier tests only leave the seed or the memory.
            return True
        found.verdict = "flaky-alone" if verdict == "not-reproduced" else verdict
        found.differences = ()
        if search.has_recurred and CONDITIONS.of(self._failure.attempt):
            found.command = reproduction(self._failure.receipt, self._failure.attempt).alone
        elif explanation.cause != "unknown":
            stress = f"--gpushard-mode={STRESS.name}"
            found.command = shlex.join(["pytest", *self._short_arguments(()), stress])
        return True

    def _search_without_leftovers(self, found: Diagnosis) -> Search | None:
        """Search again if the test fails alone only because a run has left files in the checkout.

        Return that search if it finds polluters. Later trials then lack the leftovers too.
        """
        checkout, usual = self._trials.checkout, self._trials.checkout.snapshot
        clean = without_leftovers(checkout, self._failure.receipt, self._settings.root)
        names = sorted(name for name, _ in clean.changes())
        checkout.snapshot = Path(clean.path)
        if names and self._passes_alone():
            self._states.clear()
            search = Search(self._victim, self._failure.steps, self._try, self._width)
            if search.verdict() == "polluted":
                assert search.suspects
                changed = changes(self._states[()], self._states[search.suspects])
                found.leftovers = [name for name in names if FILE + name in changed]
                found.verdict, found.alone = "polluted", search.alone
                found.after_all = search.tallies[self._failure.steps]
                return search
            if not search.alone.failures:
                found.leftovers = names
        checkout.snapshot = usual
        return None

    def _passes_alone(self) -> bool:
        self._on_trials([()])
        (result,) = self._trials.run([self._request(())])
        return result.attempt is not None and result.attempt.passed

    def _try(self, batch: Sequence[Steps]) -> list[bool]:
        self._on_trials(batch)
        results = self._trials.run([self._request(steps) for steps in batch])
        for steps, result in zip(batch, results, strict=True):
            self._note(steps, result)
        return list(map(self._is_the_failure, results))

    def _note(self, steps: Steps, result: Result) -> None:
        if result.notes:
            self._states[steps].append(result.notes.state)
            self._shuffles = result.notes.shuffles
        elif not steps and not self._states[()]:
            raise GpushardError(
                f"{self._victim} does not run here. Check out the receipt's commit, and install "
                f"what its tests need. pytest said:\n{result.log.rstrip()}"
            )
        if (attempt := result.attempt) is None:
            self._other_outcomes["did not run, since an earlier test ended the process"] += 1
        elif not attempt.passed and not self._is_the_failure(result):
            how = f"was {attempt.outcome}"
            if attempt.failed:
                how = "failed in another way" + f", at line {attempt.line}" * bool(attempt.line)
            self._other_outcomes[how] += 1
            self._examples.setdefault(how, f" ({attempt.message[:_MAX_EXAMPLE]})")

    def _is_the_failure(self, result: Result) -> bool:
        return result.attempt is not None and self._is_like(result.attempt)

    def _is_like(self, attempt: Attempt) -> bool:
        return is_same_failure(self._failure.attempt, attempt, same_source=self._is_same_source)

    def _request(self, steps: Steps) -> Request:
        wanted = {split_key(step)[0] for step in (*steps, self._victim)}
        files = [file for file in dict.fromkeys((*self._failure.files, *wanted)) if file in wanted]
        tests = (*(step for step in steps if split_key(step)[1]), self._victim)
        return self._trial((*self._arguments(files), *self._options()), tests)

    def _trial(self, arguments: Sequence[str], tests: Steps | None = None) -> Request:
        # The style of tracebacks decides which line a receipt gives for a failure.
        recorded = " ".join(self._failure.receipt.header.command or ())
        styles = re.findall(r"(?<!\S)--tb[= ](\w+)", recorded)
        return Request((*arguments, *(f"--tb={each}" for each in styles)), self._victim, tests)

    def _short_arguments(self, polluters: Steps) -> list[str]:
        """Return pytest's arguments for the polluters and the victim, as a user would type them."""
        words = self._arguments([*polluters, self._victim])
        # pytest imports a file that it is given, even if all its tests are deselected.
        words += [f"--deselect={step}::" for step in polluters if not split_key(step)[1]]
        if polluters:
            words += ["-n0", *["--randomly-dont-reorganize"] * self._shuffles]
        return [*words, *self._options()]

    def _checked_command(self, polluters: Steps) -> str:
        """Return the short command if it really fails. A fixture may reorder its tests."""
        words = self._short_arguments(polluters)
        for _ in range(_COMMAND_TRIES):
            if self._is_the_failure(*self._trials.run([self._trial(words)])):
                return shlex.join(["pytest", *words])
        return ""

    def _arguments(self, keys: Sequence[str]) -> list[str]:
        """Return files and tests as pytest's arguments, from the working folder."""
        words, needs_pyargs = [], False
        for file, name in map(split_key, keys):
            if (self._settings.root / file).exists():
                file = os.path.relpath(self._settings.root / file)
                # pytest would read a leading "-" as an option, and "@" as a file of arguments.
                words.append(join_key(f"./{file}" if file.startswith(("-", "@")) else file, name))
            elif not self._settings.root.joinpath(file.partition("/")[0]).exists() and "/" in file:
                # A receipt names a file outside the rootdir from the top of its package.
                words.append(join_key(file.removesuffix(".py").replace("/", "."), name))
                needs_pyargs = True
            elif split_key(self._victim)[0] == file:
                words.append(join_key(file, name))  # pytest will say that it is missing.
        return words + ["--pyargs"] * needs_pyargs

    def _options(self) -> list[str]:
        header = self._failure.receipt.header
        words = [
            word for option in header.options if MASK not in "".join(option) for word in option
        ]
        if header.group.config != DEFAULT_CONFIG:
            words.append(f"--gpushard-config={header.group.config}")
        # The mode's own check may have failed the test.
        if not header.group.mode_rules.counts_flakes and not self._is_stress:
            words.append(f"--gpushard-mode={header.group.mode}")
        return words

    def _differences(self) -> Iterator[str]:
        """Yield each way in which the trials were unlike the recorded run."""
        header = self._failure.receipt.header
        here = detect_origin(self._settings.root, os.environ).commit
        if header.origin.commit != here:
            then, now = (each[:12] or "unknown" for each in (header.origin.commit, here))
            edits = " with uncommitted edits" * ("+" in here)
            yield f"commit: {then} then, and {now}{edits} here"
        if header.device != (device := model_names(devices_in(os.environ))):
            yield f"device: {header.device or 'no GPU'} then, and {device or 'no GPU'} here"
        platform = platform_name()
        if header.platform not in ("", platform):
            yield f"platform: {header.platform} then, and {platform} here"
        if header.workers > 1 and self._failure.attempt.phase == "parallel":
            others = plural(header.workers - 1, "other worker")
            yield f"neighbours: {others} ran tests at the same time, and may have shared the GPU"
        for option in header.options:
            if MASK in "".join(option):
                yield f"options: {shlex.join(option)} holds a secret, so it was left out"
        for outcome, count in self._other_outcomes.most_common(3):
            example = self._examples.get(outcome, "")
            yield f"outcome: in {plural(count, 'trial')}, the test {outcome}{example}"
