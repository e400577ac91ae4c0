"""Check a project and a machine for anything that would break a run. Nothing is changed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from pytest_gpushard.benchmarks.baselines import read_baselines
from pytest_gpushard.clocks.lock import can_lock, leftover_records
from pytest_gpushard.disabled.lists import read_list
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import Device
from pytest_gpushard.gpu.health import CudaDriver
from pytest_gpushard.leaks.probes import DriverProbe, MallocProbe
from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.project import find_test_files
from pytest_gpushard.sizes import size_text
from pytest_gpushard.support.files import can_write
from pytest_gpushard.support.text import plural
from pytest_gpushard.timings import load_table

_STALE_DAYS = 90
_LOW_COVERAGE = 0.8
_CLASHES = {
    "pytest-split": ("also splits suites", "Do not give --splits together with --shard."),
    "pytest-shard": ("also splits suites", "Do not give --shard-id together with --shard."),
    "pytest-skip": ("registers --num-shards", "Do not give its sharding options with --shard."),
    "pytest-forked": (
        "hides a test's memory and GPU context from gpushard",
        "Use -n 1, not --forked.",
    ),
    "pytest-parallel": ("runs tests in threads, which gpushard cannot record", "Use -n instead."),
    "pytest-run-parallel": ("runs each test in many threads", "Leave it off in sharded jobs."),
    "flaky": (
        "claims the flaky marker, and does not retry crashes",
        "Give -p no:flaky and use --reruns.",
    ),
    "pytest-retry": (
        "hides its retries from gpushard, and claims the flaky marker",
        "Uninstall it; use --reruns.",
    ),
}
"""This maps each clashing plugin to what it does and how to avoid the clash."""


@dataclass(frozen=True)
class Finding:
    """A finding is one line of the doctor's report: a fact, advice or a problem."""

    text: str
    cure: str = ""
    """This tells the user what to do. The field's name is a key of the JSON output."""
    is_problem: bool = False
    """If True, a run would fail or harm the machine. Other findings with a fix are advice."""


def check_timings(settings: Settings, today: date) -> Iterator[Finding]:
    """Report the size and age of the timings, and how many of the test files they cover."""
    how_to_record = "Run `pytest --gpushard`, then `gpushard merge --update-timings`."
    warnings: list[str] = []
    try:
        loaded = load_table(settings, warnings.append)
    except GpushardError as error:
        yield _problem_from(error)
        return
    if loaded.path is None:
        yield Finding(
            "There are no timings yet, so shards are balanced by their number of tests.",
            how_to_record,
        )
        return
    yield from (_finding_from(warning) for warning in warnings)
    table = loaded.table
    tests = plural(sum(len(file.tests) for file in table.files.values()), "test")
    yield Finding(f"{loaded.path}: {tests} in {plural(len(table.files), 'file')}")
    try:
        changed = date.fromisoformat(table.updated)
    except ValueError:
        changed = date.fromtimestamp(loaded.path.stat().st_mtime)
    days = max((today - changed).days, 0)
    yield Finding(
        f"Last changed {plural(days, 'day')} ago", how_to_record if days > _STALE_DAYS else ""
    )
    if files := find_test_files(settings.root, settings.paths):
        known = len(files & table.files.keys())
        fix = how_to_record if known < _LOW_COVERAGE * len(files) else ""
        yield Finding(f"They cover {known:,} of the {plural(len(files), 'test file')} here", fix)


def check_inputs(settings: Settings) -> Iterator[Finding]:
    """Check the disabled lists, the baselines and the folder for receipts.

    Lists at a URL are not fetched; ``gpushard disabled check`` checks those.
    """
    for source in (each for each in settings.disabled if isinstance(each, Path)):
        try:
            parsed = read_list(source, settings, lambda _: None)
            yield Finding(f"{source}: {plural(len(parsed.entries), 'entry', 'entries')}")
            yield from map(_finding_from, parsed.problems)
        except GpushardError as error:
            yield _problem_from(error)
    if settings.baseline and not settings.baseline.exists():
        fix = "Check the path, or make it with `gpushard merge --update-baseline`."
        yield Finding(f"The baseline file {settings.baseline} does not exist.", fix)
    try:
        if baselines := read_baselines(settings.baseline_path):
            yield Finding(f"{settings.baseline_path}: {plural(len(baselines), 'baseline')}")
    except GpushardError as error:
        yield _problem_from(error)
    if can_write(settings.runs_dir):
        yield Finding(f"Receipts go to {settings.runs_dir}")
    else:
        fix = "Set --gpushard-dir to a folder that can be written."
        yield Finding(f"No receipt can be written in {settings.runs_dir}.", fix, is_problem=True)


def check_gpus(devices: Sequence[Device]) -> Iterator[Finding]:
    """Describe each visible GPU."""
    for each in devices:
        facts = [each.model, each.arch]
        if each.memory_bytes:
            facts.append(size_text(each.memory_bytes))
        facts.append(each.uuid)
        if each.driver:
            facts.append(f"driver {each.driver}")
        yield Finding(f"{each.index}: {', '.join(filter(None, facts))}")
    if not devices:
        yield Finding("No GPU was found. Only clock locking and the GPU probes need one.")


def check_probes(devices: Sequence[Device]) -> Iterator[Finding]:
    """Report which leak probes would work here.

    No framework is imported, because that takes seconds and may start a GPU.
    """
    for name in ("torch", "cupy", "jax"):
        if find_spec(name):
            yield Finding(f"{name}: works once the tests start it")
        else:
            yield Finding(f"{name}: idle, as it is not installed")
    nvidia = [device for device in devices if device.vendor == "nvidia"]
    for probe in (DriverProbe(nvidia, CudaDriver()), MallocProbe()):
        try:
            probe.read()
        except Exception as error:
            yield Finding(f"{probe.name}: off ({error})", "The other probes work without it.")
            continue
        if probe.name != "driver":
            state = "works"
        elif nvidia:
            state = "works, unless a container hides our pid"
        else:
            state = "idle, with no NVIDIA GPU"
        yield Finding(f"{probe.name}: {state}")
    yield Finding("python: works")


def check_clocks(
    settings: Settings, devices: Sequence[Device], environ: Mapping[str, str]
) -> Iterator[Finding]:
    """Report whether the GPU clocks could be locked, and whether an earlier lock is left over."""
    is_needed = settings.clocks is not None and not settings.allow_unlocked
    if not devices:
        fix = "Regression tests fail here unless allow-unlocked is set." if is_needed else ""
        yield Finding("There is no GPU to lock.", fix)
    elif obstacle := can_lock(devices, environ):
        yield _finding_from(f"They could not be locked: {obstacle}", is_problem=is_needed)
    else:
        yield Finding("They could be locked, as far as can be told without trying.")
    try:
        leftovers = leftover_records(settings)
    except GpushardError as error:
        yield _problem_from(error)
        return
    yield from (Finding(str(each), "Run `gpushard clocks reset`.", True) for each in leftovers)
    if not leftovers:
        yield Finding("No lock record is left over.")


def check_plugins() -> Iterator[Finding]:
    """List the versions of the required plugins, and report missing or clashing ones."""
    points = metadata.entry_points(group="pytest11")
    versions = {
        each.dist.name.lower().replace("_", "-"): each.dist.version for each in points if each.dist
    }
    stack = ("pytest", "pytest-gpushard", "pytest-xdist", "pytest-rerunfailures")
    versions["pytest"] = metadata.version("pytest")
    yield Finding(", ".join(f"{name} {versions[name]}" for name in stack if name in versions))
    for name in (name for name in stack if name not in versions):
        yield Finding(f"{name} is not installed.", f"Install {name}.", is_problem=True)
    for name in sorted(versions.keys() & _CLASHES.keys()):
        clash, fix = _CLASHES[name]
        yield Finding(f"{name} {versions[name]} {clash}.", fix)


def _problem_from(error: GpushardError) -> Finding:
    return _finding_from(str(error), is_problem=True)


def _finding_from(message: str, *, is_problem: bool = False) -> Finding:
    """Turn one of gpushard's messages into a finding. Its last sentence is the fix."""
    cause, _, fix = message.rpartition(". ")
    if not cause:
        return Finding(message, "", is_problem)
    return Finding(f"{cause}.", fix, is_problem)
