"""Declare every setting once, for its flag, its variable and its key in ``pyproject.toml``."""

from pathlib import Path

from pytest_gpushard.modes import MODES, NORMAL, mode_named
from pytest_gpushard.settings import kinds
from pytest_gpushard.settings.kinds import Setting, SettingsBase


class Settings(SettingsBase):
    """The settings of a run, each read as an attribute. ``loader.load_settings`` builds them."""

    shard = Setting(
        kinds.shard,
        None,
        "I/N",
        "Run only shard I of N, counted from 1. With 'auto', read I and N from the CI system's "
        "variables. Short forms: --shard I/N, --shard I --num-shards N, --shard auto.",
    )
    config = Setting(
        kinds.text,
        "default",
        "NAME",
        "Use the config with this name. A config is one way to run the suite, with its own "
        "timings, and its own settings under [tool.gpushard.configs.NAME].",
    )
    timings = Setting(
        kinds.path,
        None,
        "PATH",
        "Use this file of test durations. The default is gpushard-timings.json, or "
        ".test_durations if only that exists.",
    )
    store = Setting(
        kinds.or_off(kinds.store),
        None,
        "git|FOLDER|URL",
        "Read timings and history from this store, to which `gpushard merge --push` adds each run. "
        "'git' is a ref of the project's remote, and 'git:BRANCH' a branch there. 'off' is none.",
    )
    expect_plan = Setting(
        kinds.digest,
        None,
        "DIGEST",
        "Refuse to start unless the plan that splits the tests has this digest, as shown by "
        "`gpushard plan`.",
    )
    together = Setting(
        kinds.texts,
        (),
        "GLOB",
        "Keep the tests of each matching file, class or function together, on one shard and one "
        "worker.",
        repeatable=True,
    )
    collect = Setting(
        kinds.choice("own", "all"),
        "own",
        "own|all",
        "Choose whose tests a shard collects: its own and those that can affect them (own), or "
        "every shard's (all). Every test file is imported either way.",
    )
    queue = Setting(
        kinds.or_off(kinds.queue),
        None,
        "URL",
        "Let the shards take their tests from one queue on this Valkey or Redis server, such as "
        "redis://HOST:PORT. 'off' is none. Without -n, a queue implies -n 1.",
    )
    resume = Setting(
        kinds.switch,
        False,
        "",
        "Run only the tests that failed or never ran in this shard's earlier attempts at the same "
        "commit, plan and command. If there was no such attempt, run every test.",
    )
    select = Setting(
        kinds.choice("all", "affected", "audit"),
        "all",
        "all|affected|audit",
        "Choose which tests run: all, only those that a change since the recorded run can affect "
        "(affected), or all with a report on what that would have saved and missed (audit).",
    )
    order = Setting(
        kinds.choice("default", "failures-first"),
        "default",
        "default|failures-first",
        "With 'failures-first', start with the test files that failed recently, were edited, are "
        "new, or are named after edited source files.",
    )
    serial = Setting(
        kinds.texts,
        (),
        "GLOB",
        "Run the matching tests one at a time, after the parallel tests have finished.",
        repeatable=True,
    )
    cache = Setting(
        kinds.choice("keep", "fresh", "off"),
        "keep",
        "keep|fresh|off",
        "Choose the caches of compiled kernels: use the usual ones (keep), give each phase of the "
        "run empty ones (fresh), or do that and also turn caching off (off).",
    )
    keep_cache = Setting(
        kinds.or_off(kinds.path),
        None,
        "PATH",
        "Compile kernels into fresh caches in this folder, and keep them after the run. 'off' is "
        "none.",
    )
    cache_dir = Setting(
        kinds.or_off(kinds.path),
        None,
        "FOLDER",
        "Keep the caches of Triton, Inductor, JAX and CuPy in this folder from run to run, and "
        "prune what recent runs did not use. 'off' is none.",
    )
    compile_ahead = Setting(
        kinds.switch,
        False,
        "",
        "Record the Triton kernels that each test needs, and compile those that earlier runs "
        "recorded on idle cores, before the tests need them.",
    )
    autotune = Setting(
        kinds.choice("full", "reuse", "first"),
        "full",
        "full|reuse|first",
        "Choose how Triton's autotuned kernels get their configs: time them all (full), take the "
        "winner that an earlier run recorded if nothing has changed (reuse), or take the first "
        "that launches (first).",
    )
    devices = Setting(
        kinds.choice("spread", "all"),
        "spread",
        "spread|all",
        "Choose which GPUs each parallel worker sees: one of the visible GPUs (spread), or every "
        "one (all).",
    )
    memory_share = Setting(
        kinds.switch,
        False,
        "",
        "Limit each parallel worker to its share of the memory of the GPU that it runs on.",
    )
    timeout = Setting(
        kinds.number,
        0.0,
        "SECONDS",
        "Fail a test that runs longer than this, and replace its worker. 0 means no limit. "
        "Without -n, a timeout implies -n 1.",
    )
    start_timeout = Setting(
        kinds.number,
        None,
        "SECONDS",
        "Kill a worker that takes longer than this to start and collect the tests. The default is "
        "ten times the test timeout and at least 30 seconds, or an hour if there is no test "
        "timeout.",
    )
    preload = Setting(
        kinds.modules,
        "auto",
        "auto|off|MODULES",
        "Import these libraries once, in a process from which the workers are forked. With 'auto', "
        "take torch, Triton, NumPy and transformers if the suite imports them. With 'off', fork "
        "no worker.",
    )
    heartbeat = Setting(
        kinds.number,
        60.0,
        "SECONDS",
        "Print the name of a running test at this interval, to show that the job is alive. 0 "
        "turns this off.",
    )
    disabled = Setting(
        kinds.sources,
        (),
        "PATH|URL",
        "Skip the tests that are listed in this file or at this URL.",
        repeatable=True,
    )
    platform = Setting(
        kinds.texts,
        (),
        "LABEL",
        "Add this label to the platforms detected on this machine, so that disabled-list entries "
        "for that platform apply here.",
        repeatable=True,
    )
    triage = Setting(
        kinds.table(
            {
                "jobs": kinds.whole,
                "lookback-hours": kinds.number,
                "default-branch": kinds.texts,
                "passes": kinds.whole,
                "healthy-days": kinds.number,
                "quiet-days": kinds.number,
                "max-share": kinds.share,
                "floor": kinds.whole,
                "aggregate-from": kinds.count,
            }
        ),
        (),
        "KEY=VALUE",
        "Give `gpushard disabled triage` these thresholds, usually as the table "
        "[tool.gpushard.triage]. Each key is named after the option that overrides it.",
        repeatable=True,
    )
    fail_on_flaky = Setting(
        kinds.switch, False, "", "Fail the job when a test passes only on a retry."
    )
    mode = Setting(
        kinds.choice(*MODES),
        NORMAL.name,
        "MODE",
        "Choose what the run does: "
        + "; ".join(f"{mode.purpose} ({mode.name})" for mode in MODES.values())
        + ".",
    )
    leak_threshold = Setting(
        kinds.sizes,
        (),
        "PROBE=SIZE",
        "In the mode mem-leak-check, ignore growth below SIZE in the memory counter PROBE, as in "
        "malloc=16MiB.",
        repeatable=True,
    )
    repeats = Setting(
        kinds.count,
        50,
        "N",
        "Run each test up to this many times, in the modes rerun-disabled-tests and stress.",
    )
    repeat_new = Setting(
        kinds.count,
        1,
        "N",
        "Run each test that the timings do not know N times, and fail the job if any try fails.",
    )
    time_budget = Setting(
        kinds.number,
        3600.0,
        "SECONDS",
        "Stop repeating tests after this time: in the mode rerun-disabled-tests, for repeat-new, "
        "and in `gpushard bisect`. The modes stress and sanitize start no test after it.",
    )
    regression = Setting(
        kinds.texts,
        (),
        "GLOB",
        "Treat the matching tests as performance regression tests, which run last and one at a "
        "time.",
        repeatable=True,
    )
    clocks = Setting(
        kinds.or_off(kinds.clock),
        None,
        "MHZ|auto|off",
        "Lock the GPUs' clocks at this frequency while the regression tests run. With 'auto', use "
        "two thirds of the highest supported clock.",
    )
    allow_unlocked = Setting(
        kinds.switch,
        False,
        "",
        "Run the regression tests even if the GPUs' clocks cannot be locked.",
    )
    lock_dir = Setting(
        kinds.path,
        None,
        "PATH",
        "Use this folder to record which job holds each GPU and which clocks are locked. All jobs "
        "on a machine must use the same folder.",
    )
    baseline = Setting(
        kinds.path,
        None,
        "PATH",
        "Use this file of reference times for gpu_benchmark measurements. The default is "
        "gpushard-baseline.json.",
    )
    tolerance = Setting(
        kinds.share,
        0.05,
        "SHARE",
        "Let a gpu_benchmark measurement be this much slower than its baseline before its test "
        "fails, written as 0.05 or 5%.",
    )
    problems = Setting(
        kinds.or_off(kinds.source),
        None,
        "PATH|URL",
        "Read benchmark problems from this file or URL, and run each test that takes the "
        "gpu_problem fixture once for each problem. 'off' is none.",
    )
    paths = Setting(
        kinds.paths,
        (),
        "PATH",
        "Run the tests under this path when pytest is given no path on the command line.",
        repeatable=True,
    )
    env = Setting(
        kinds.variables,
        (),
        "NAME=VALUE",
        "Set this environment variable for the tests, unless it is already set.",
        repeatable=True,
    )
    runner = Setting(
        kinds.texts,
        (),
        "LABEL",
        "Give the config's jobs this runner label in the output of `gpushard matrix`.",
        repeatable=True,
    )
    optional = Setting(
        kinds.switch,
        False,
        "",
        "Mark the config's jobs as unstable in the output of `gpushard matrix`, so that they may "
        "fail without failing the workflow.",
    )
    schedule = Setting(
        kinds.lines,
        (),
        "CRON",
        "Mark the config's jobs in the output of `gpushard matrix` to run only on this cron "
        "schedule.",
        repeatable=True,
    )
    replay = Setting(
        kinds.or_off(kinds.path),
        None,
        "RECEIPT",
        "Run the tests of one worker in this receipt again, in the same order, up to the test "
        "that failed. With a test's id, run only that test. A receipt is the file that a run "
        "writes in .gpushard/runs.",
    )
    replay_until = Setting(
        kinds.text, None, "TEST", "End a replay (--gpushard-replay) with this test."
    )
    replay_worker = Setting(
        kinds.text,
        None,
        "WORKER",
        "Choose the worker whose tests a replay (--gpushard-replay) runs, such as gw2.",
    )
    tag = Setting(
        kinds.tags,
        (),
        "KEY=VALUE",
        "Add this label to the run's receipt and to exported results, as in gpu=h100.",
        repeatable=True,
    )
    dir = Setting(
        kinds.path,
        None,
        "PATH",
        "Keep receipts, downloads and the test history in this folder. The default is .gpushard.",
    )
    history_runs = Setting(
        kinds.count,
        200,
        "N",
        "Keep this many CI runs in the test history for each config and mode.",
    )

    @property
    def position(self) -> tuple[int, int]:
        """Return this run's shard and the number of shards. A run that is no shard is 1 of 1."""
        return self.shard if isinstance(self.shard, tuple) else (1, 1)

    @property
    def queue_url(self) -> str | None:
        """Return the queue of a shard. Any other run ignores the setting."""
        if mode_named(self.mode).rotates:
            # The first shard to use up its time budget would leave out the others' tests too.
            return None
        return self.queue if self.shard and not self.replay else None

    @property
    def baseline_path(self) -> Path:
        """Return the path of the baseline file, whether or not it exists."""
        return self.baseline or self.root / "gpushard-baseline.json"

    @property
    def alone(self) -> tuple[str, ...]:
        """Return the globs of the tests that must run one at a time."""
        return (*self.serial, *self.regression)
