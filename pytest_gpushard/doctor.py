"""Define ``gpushard doctor``, which shows the settings in force and what would break a run."""

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from pytest_gpushard import walltime
from pytest_gpushard.benchmarks.baselines import read_baselines
from pytest_gpushard.clocks.lock import can_lock, leftover_records
from pytest_gpushard.command import Exit, echo_json, json_option, setting_options, settings_from
from pytest_gpushard.disabled.lists import read_list
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu import Device, visible_devices
from pytest_gpushard.gpu.health import CudaDriver
from pytest_gpushard.leaks.probes import DriverProbe, MallocProbe
from pytest_gpushard.settings import Settings
from pytest_gpushard.settings.project import find_test_files
from pytest_gpushard.support.downloads import printable
from pytest_gpushard.support.files import can_write
from pytest_gpushard.support.text import one_line, plural, size_text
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


@click.command()
@setting_options("config", "timings", "store")
@json_option
def doctor(as_json: bool, **flags: Any) -> None:
    """Show the settings in force, and check the timings, GPUs, clocks and plugins.

    It changes nothing, and exits 1 if it finds a problem. Having no GPU is not a problem.

    \b
    Example:
        gpushard doctor --config h100
    """
    settings = settings_from(flags)
    devices = visible_devices(os.environ)
    sections = {
        "Timings": list(_check_timings(settings, walltime.today())),
        "Files": list(_check_inputs(settings)),
        "GPUs": list(_check_gpus(devices)),
        "Leak probes": list(_check_probes(devices)),
        "Clocks": list(_check_clocks(settings, devices, os.environ)),
        "Plugins": list(_check_plugins()),
    }
    rows = list(_settings_in_force(settings))
    problems = sum(each.is_problem for findings in sections.values() for each in findings)
    if as_json:
        found = [{"topic": name, **asdict(each)} for name in sections for each in sections[name]]
        echo_json({"version": 1, "root": str(settings.root), "settings": rows, "findings": found})
    else:
        _show_settings(settings.root, rows)
        for title, findings in sections.items():
            _show_section(title, findings)
        verdict = f"{plural(problems, 'problem')}." if problems else "No problem found."
        click.secho(f"\n{verdict}", fg="red" if problems else "green", bold=True)
    raise SystemExit(Exit.FAILED if problems else Exit.OK)


def _check_timings(settings: Settings, today: date) -> Iterator[Finding]:
    """Report the size and age of the timings, and how many of the test files they cover."""
    how_to_record = "Run `pytest --gpushard`, then `gpushard merge --update-timings`."
    warnings: list[str] = []
    try:
        loaded = load_table(settings, warnings.append)
    except GpushardError as error:
        yield _finding_from(str(error), is_problem=True)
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
        changed = walltime.date_of(loaded.path.stat().st_mtime)
    days = max((today - changed).days, 0)
    yield Finding(
        f"Last changed {plural(days, 'day')} ago", how_to_record if days > _STALE_DAYS else ""
    )
    if files := find_test_files(settings.root, settings.paths):
        known = len(files & table.files.keys())
        fix = how_to_record if known < _LOW_COVERAGE * len(files) else ""
        yield Finding(f"They cover {known:,} of the {plural(len(files), 'test file')} here", fix)


def _check_inputs(settings: Settings) -> Iterator[Finding]:
    """Check the disabled lists, the baselines and the folder for receipts.

    Lists at a URL are not fetched; ``gpushard disabled check`` checks those.
    """
    for source in (each for each in settings.disabled if isinstance(each, Path)):
        try:
            parsed = read_list(source, settings, lambda _: None)
            yield Finding(f"{source}: {plural(len(parsed.entries), 'entry', 'entries')}")
            yield from map(_finding_from, parsed.problems)
        except GpushardError as error:
            yield _finding_from(str(error), is_problem=True)
    if settings.baseline and not settings.baseline.exists():
        fix = "Check the path, or make it with `gpushard merge --update-baseline`."
        yield Finding(f"The baseline file {settings.baseline} does not exist.", fix)
    try:
        if baselines := read_baselines(settings.baseline_path):
            yield Finding(f"{settings.baseline_path}: {plural(len(baselines), 'baseline')}")
    except GpushardError as error:
        yield _finding_from(str(error), is_problem=True)
    if can_write(settings.runs_dir):
        yield Finding(f"Receipts go to {settings.runs_dir}")
    else:
        fix = "Set --gpushard-dir to a folder that can be written."
        yield Finding(f"No receipt can be written in {settings.runs_dir}.", fix, is_problem=True)


def _check_gpus(devices: Sequence[Device]) -> Iterator[Finding]:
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


def _check_probes(devices: Sequence[Device]) -> Iterator[Finding]:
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


def _check_clocks(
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
        yield _finding_from(str(error), is_problem=True)
        return
    yield from (Finding(str(each), "Run `gpushard clocks reset`.", True) for each in leftovers)
    if not leftovers:
        yield Finding("No lock record is left over.")


def _check_plugins() -> Iterator[Finding]:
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


def _finding_from(message: str, *, is_problem: bool = False) -> Finding:
    """Turn one of gpushard's messages into a finding. Its last sentence is the fix."""
    cause, _, fix = message.rpartition(". ")
    if not cause:
        return Finding(message, "", is_problem)
    return Finding(f"{cause}.", fix, is_problem)


def _settings_in_force(settings: Settings) -> Iterator[dict[str, str]]:
    for name, setting in Settings.declared().items():
        value = settings.values.get(name, setting.default)
        if name == "shard" and type(value) is tuple:
            text = "/".join(map(str, value))
        else:
            text = _value_text(value)
        yield {"name": name, "value": text, "origin": settings.origins.get(name, "default")}


def _value_text(value: object) -> str:
    """Return a setting's value as text. A URL is shown without its secrets."""
    if isinstance(value, tuple):
        return ", ".join(
            "=".join(map(_value_text, e)) if type(e) is tuple else _value_text(e) for e in value
        )
    if isinstance(value, str) and "://" in value:
        return printable(value)
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _show_settings(root: Path, rows: list[dict[str, str]]) -> None:
    click.secho(one_line(f"Settings, for {root}"), bold=True)
    for row in (row for row in rows if row["origin"] != "default"):
        click.echo(one_line(f"  {row['name']} = {row['value']}  (from {row['origin']})"))
    defaults = [
        f"{r['name']}={r['value']}" for r in rows if r["origin"] == "default" and r["value"]
    ]
    text = f"By default: {', '.join(defaults)}"
    click.echo(
        textwrap.fill(
            text, 96, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
        )
    )


def _show_section(title: str, findings: list[Finding]) -> None:
    click.secho(f"\n{title}", bold=True)
    for each in findings:
        if each.is_problem:
            click.secho(f"  problem: {one_line(each.text)}", fg="red")
        else:
            click.secho(f"  {one_line(each.text)}", fg="yellow" if each.cure else None)
        if each.cure:
            click.echo(f"    {one_line(each.cure)}")
