"""Apply PyTorch's rules for filtering a job matrix and choosing its runners."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.matrix.rows import Row, is_set, load_yaml
from pytest_gpushard.matrix.trigger import Trigger
from pytest_gpushard.model import DEFAULT_CONFIG
from pytest_gpushard.support.files import parse_json

_SHAPE = '{"NAME": [author, number, URL, workflow, platform, job]}'
_WHOLE_JOBS = ("", "build", "test", "build-and-test")
_ONE_CONFIG = re.compile(r"(?:test|build-and-test) \((.+)\)")

NIGHTLY_CRON = "29 8 * * *"

_CONFIG_LABEL = "test-config/"
_LEAK_CHECK = {"mem_leak_check": "mem_leak_check"}
_RERUN_DISABLED = {"rerun_disabled_tests": "rerun_disabled_tests"}
_UNSTABLE = {"unstable": "unstable"}
_SWITCHES = (
    *("ci-verbose-test-logs", "ci-test-showlocals", "ci-no-test-timeout"),
    *("ci-no-td", "ci-td-distributed"),
)

OPT_OUT_LABEL = "no-runner-experiments"

_FLEET = "lf"
_PROTECTED_BRANCHES = ("main", "nightly", "release", "landchecks")
_NAME = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_-]*[A-Za-z0-9])?")
_TYPES = {"rollout_perc": (int, float), "all_branches": (bool,), "default": (bool,)}
_FIX = "Write `experiments: {lf: {rollout_perc: 25}}`, a line `---`, then lines like `@user,lf`."


class ListedJob(NamedTuple):
    """Holds one entry of a list: a job, and the URL of the issue that lists it."""

    url: str
    workflow: str
    platform: str
    job: str

    def covers(self, config: str) -> bool:
        """Return whether the entry names this config, or the whole job."""
        match = _ONE_CONFIG.fullmatch(self.job)
        return match[1] == config if match else self.job in _WHOLE_JOBS


def parse_job_list(text: str, source: str, warn: Warn) -> list[ListedJob]:
    """Return a list's entries. Warn about unreadable ones, and fail if all are unreadable."""
    document = parse_json(text, source, f"Write {_SHAPE}.")
    if not isinstance(document, dict):
        raise GpushardError(f"{source} is not a list of jobs. Write {_SHAPE}.")
    jobs, bad = [], []
    for name, record in document.items():
        match record:
            case [_, _, str(url), str(workflow), str(platform), str(job)]:
                jobs.append(ListedJob(url, workflow, platform, job))
            case _:
                bad.append(name)
    if bad:
        message = f"{source}: {len(bad):,} of its entries cannot be read, first {bad[0][:200]!r}."
        if not jobs:
            raise GpushardError(f"{message} Write {_SHAPE}.")
        warn(f"{message} The rest apply. Write {_SHAPE}.")
    return jobs


@dataclass(frozen=True)
class Rules:
    """Holds the options of ``gpushard matrix filter`` that do not come from the trigger."""

    job_name: str = ""
    selected_configs: Collection[str] = ()
    """The configs to keep, in lower case. If it is empty, all are kept."""
    nightly_cron: str = NIGHTLY_CRON
    disabled: Sequence[ListedJob] = ()
    unstable: Sequence[ListedJob] = ()

    @property
    def can_check_leaks(self) -> bool:
        """Return whether the job's name says that it runs on a GPU."""
        return "cuda" in self.job_name or "rocm" in self.job_name


def filter_rows(rows: Sequence[Row], trigger: Trigger, rules: Rules, warn: Warn) -> list[Row]:
    """Return the rows that should run, with their mode and any ``unstable`` flag added."""
    kept = [row for number, row in enumerate(rows, 1) if _is_due(row, number, trigger.cron)]
    if labels := {label for label in trigger.labels if label.startswith(_CONFIG_LABEL)}:
        kept = [row for row in kept if _CONFIG_LABEL + _config(row) in labels]
    if rules.selected_configs:
        kept = [row for row in kept if _config(row).lower() in rules.selected_configs]
    if trigger.cron and trigger.cron.split() == rules.nightly_cron.split():
        modes = [_LEAK_CHECK, _RERUN_DISABLED] if rules.can_check_leaks else [_RERUN_DISABLED]
        kept = [row | mode for row in kept for mode in modes]
    if trigger.branch != "nightly":
        kept = _apply_lists(kept, trigger.workflow, rules, warn)
    if "enable-mem-leak-check" in trigger.labels and rules.can_check_leaks:
        kept = [row | _LEAK_CHECK for row in kept]
    return kept


def step_outputs(
    rows: Sequence[Row], trigger: Trigger, job_name: str, reenabled: Sequence[int]
) -> dict[str, str]:
    """Return the step outputs under PyTorch's names, with booleans as ``True`` and ``False``."""
    is_trunk = trigger.branch == "main" or re.fullmatch(r"trunk/[0-9a-f]{40}", trigger.tag)
    all_unstable = bool(rows) and all(is_set(row, "unstable") for row in rows)
    outputs = {
        "test-matrix": json.dumps({"include": rows}),
        "is-test-matrix-empty": not rows,
        "keep-going": bool(is_trunk) or trigger.asks_for("keep-going"),
        "is-unstable": "unstable" in job_name or all_unstable,
        "reenabled-issues": ",".join(map(str, reenabled)),
        **{switch: trigger.asks_for(switch) for switch in _SWITCHES},
    }
    return {name: str(value) for name, value in outputs.items()}


@dataclass(frozen=True)
class Experiment:
    """Holds one experiment's settings, under the names that PyTorch gives them."""

    rollout_perc: float = 0
    all_branches: bool = False
    default: bool = True


@dataclass(frozen=True)
class Rollout:
    """Holds all experiments, and the users who opted in or out of them."""

    experiments: Mapping[str, Experiment]
    choices: Mapping[tuple[str, str], float]
    """The percentage that each user chose for each experiment. Opting out is stored as 0."""


@dataclass(frozen=True)
class Run:
    """Describes the workflow run for which experiments are chosen."""

    id: str
    branch: str
    users: Collection[str]
    eligible: Collection[str] = ()
    opted_out: Collection[str] = ()


def parse_rollout(text: str, source: str, warn: Warn) -> Rollout:
    """Parse the settings: experiments in YAML, a line ``---``, then one line for each user."""
    # In an issue's comment, the settings are inside a code block.
    bare = re.sub(r"(?m)^```.*$", "", text.replace("\r\n", "\n"))
    parts = re.split(r"(?m)^ *--- *$", bare, maxsplit=1)
    # Without a line `---`, the whole text is the list of users.
    document = load_yaml(parts[0], source, _FIX) if len(parts) == 2 else None
    if isinstance(document, dict):
        document = document.get("experiments")
    listed = document or {}
    if not isinstance(listed, dict):
        raise GpushardError(f"{source} lists no experiments by name. {_FIX}")
    if not listed:
        warn(f"{source} has no experiments above a line `---`, so none is on.")
    experiments = {}
    for name, fields in listed.items():
        if _NAME.fullmatch(name) and isinstance(fields, dict | None):
            experiments[name] = _experiment(fields or {}, f"{source}, experiment {name}", warn)
        else:
            warn(f"{source}: experiment {name!r} has a bad name or no settings. {_FIX}")
    return Rollout(experiments, _choices(parts[-1]))


def enabled_experiments(rollout: Rollout, run: Run) -> list[str]:
    """Return the names of the experiments that are on for this run."""
    return [
        name for name in rollout.experiments if _draw(run.id, name) < _chance(rollout, name, run)
    ]


def label_prefix(enabled: Sequence[str], warn: Warn, *, canary: bool = False) -> str:
    """Return a prefix such as ``lf.c.other.``: the fleet, then at most one other experiment."""
    others = [name for name in enabled if name != _FLEET]
    if len(others) > 1:
        warn(f"a label holds one experiment beside {_FLEET}, so only {others[0]} applies.")
    prefix = ""
    if _FLEET in enabled:
        prefix = f"{_FLEET}.c." if canary else f"{_FLEET}."
    if others:
        prefix += f"{others[0]}."
    return prefix


def arc_label_prefix(enabled: Sequence[str]) -> str:
    """Return the prefix of PyTorch's ARC runners, which names only the fleet."""
    return "lf-" if _FLEET in enabled else "mt-"


def _listed_for(jobs: Iterable[ListedJob], workflow: str, job_name: str) -> list[ListedJob]:
    """Return the entries for this workflow and for the platform in ``job_name``."""
    platform = _platform(job_name.partition("/")[0])
    return [job for job in jobs if job.workflow == workflow and _platform(job.platform) == platform]


def _platform(name: str) -> str:
    return re.sub(r"-(?:build|test)$", "", name.strip())


def _config(row: Row) -> str:
    return str(row.get("config") or DEFAULT_CONFIG).strip()


def _is_due(row: Row, number: int, cron: str) -> bool:
    """Return whether a row has no schedule, or has one that matches ``cron``."""
    if not (given := row.get("schedule")):
        return True
    crons = given if isinstance(given, list) else [given]
    if not all(isinstance(each, str) and each.strip() for each in crons):
        raise GpushardError(
            f'the matrix, row {number}: its schedule is no cron. Write "0 3 * * *", or a list.'
        )
    return any(each.split() == cron.split() for each in crons)


def _apply_lists(rows: list[Row], workflow: str, rules: Rules, warn: Warn) -> list[Row]:
    """Drop the rows of disabled jobs, and mark the rows of unstable jobs."""
    if not (workflow and rules.job_name):
        if rules.disabled or rules.unstable:
            warn("the lists of jobs are not applied. Give both --workflow and --job-name.")
        return rows
    configs = dict.fromkeys(map(_config, rows))

    def covered(jobs: Sequence[ListedJob], state: str) -> set[str]:
        ours = _listed_for(jobs, workflow, rules.job_name)
        urls = {config: job.url for job in ours for config in configs if job.covers(config)}
        for config, url in urls.items():
            warn(f"config {config!r} is {state}: see {url!r}.")
        return set(urls)

    disabled, unstable = covered(rules.disabled, "disabled"), covered(rules.unstable, "unstable")
    return [
        row | _UNSTABLE if _config(row) in unstable else row
        for row in rows
        if _config(row) not in disabled
    ]


def _chance(rollout: Rollout, name: str, run: Run) -> float:
    """Return the chance, in percent, that an experiment is on. The users' lowest choice wins."""
    experiment = rollout.experiments[name]
    if run.branch.partition("/")[0] in _PROTECTED_BRANCHES and not experiment.all_branches:
        return 0
    is_eligible = name in run.eligible if run.eligible else experiment.default
    if name in run.opted_out or not is_eligible:
        return 0
    chosen = (rollout.choices.get((user.lower(), name)) for user in run.users)
    return min((each for each in chosen if each is not None), default=experiment.rollout_perc)


def _draw(run_id: str, name: str) -> float:
    """Return a number from 0 to just under 100 that all jobs and attempts of a run share."""
    digest = hashlib.sha256(f"{run_id}/{name}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:4], "big") * 100 / 2**32


def _experiment(fields: Mapping[str, Any], place: str, warn: Warn) -> Experiment:
    for key, value in fields.items():
        if key not in _TYPES:
            warn(f"{place}: {key!r} is ignored. The keys are {', '.join(_TYPES)}.")
        elif type(value) not in _TYPES[key]:
            raise GpushardError(f"{place}: {key} cannot be {value!r}. {_FIX}")
    return Experiment(**{key: value for key, value in fields.items() if key in _TYPES})


def _choices(text: str) -> dict[tuple[str, str], float]:
    """Parse lines such as ``@user,lf,other:25,-third``, where a minus sign opts out."""
    choices: dict[tuple[str, str], float] = {}
    for line in text.splitlines():
        user, *entries = map(str.strip, line.split(","))
        if not user.startswith("@"):
            continue
        for entry in entries:
            name, _, share = entry.partition(":")
            key = user[1:].lower(), name.strip().removeprefix("-")
            percentage = 0 if name.startswith("-") else _percentage(share.strip())
            choices[key] = min(percentage, choices.get(key, 100))
    return choices


def _percentage(text: str) -> float:
    """Return the number in ``text``, limited to 0 to 100. Any other text means 100."""
    is_number = re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", text)
    return min(max(float(text), 0), 100) if is_number else 100
