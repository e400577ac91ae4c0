"""Every setting, declared once for its flag, its variable and its key in the table."""

from pytest_gpushard.settings import kinds
from pytest_gpushard.settings.base import Setting, SettingsBase


class Settings(SettingsBase):
    """The settings in force. ``settings.loading.load_settings`` builds them."""

    shard = Setting(
        kinds.shard,
        None,
        "I/N",
        "Run shard I of N, counted from 1, or 'auto' to ask the CI system. "
        "Short forms: --shard I/N, --shard I --num-shards N, --shard auto.",
    )
    config = Setting(
        kinds.text, "default", "NAME", "A named way to run the suite, with timings of its own."
    )
    timings = Setting(
        kinds.path,
        None,
        "PATH",
        "The timings file. Without it: gpushard-timings.json, else .test_durations.",
    )
    expect_plan = Setting(kinds.digest, None, "DIGEST", "Refuse to start on any other plan.")
    together = Setting(
        kinds.texts, (), "GLOB", "Files, classes or functions that are never cut.", repeatable=True
    )
    collect = Setting(
        kinds.choice("own", "all"),
        "own",
        "own|all",
        "Import only the files that this shard has a part in, or all of them.",
    )
    serial = Setting(
        kinds.texts, (), "GLOB", "Tests that run alone, after the others.", repeatable=True
    )
    cache = Setting(
        kinds.choice("keep", "fresh", "off"),
        "keep",
        "keep|fresh|off",
        "Kernel caches: leave them, give each phase empty ones, or also turn caching off.",
    )
    keep_cache = Setting(
        kinds.path, None, "PATH", "Put the run's fresh kernel caches here, and leave them."
    )
    devices = Setting(
        kinds.choice("spread", "all"),
        "spread",
        "spread|all",
        "Give each parallel worker one of the visible GPUs, or all of them.",
    )
    memory_share = Setting(
        kinds.switch, False, "", "Limit each parallel worker to its share of its GPU's memory."
    )
    timeout = Setting(
        kinds.number, 0.0, "SECONDS", "When a test counts as hung; 0 for never. Implies -n 1."
    )
    start_timeout = Setting(
        kinds.number,
        None,
        "SECONDS",
        "How long a worker may take to start and collect. "
        "Without it: ten times the timeout but at least 30, else an hour.",
    )
    heartbeat = Setting(
        kinds.number, 60.0, "SECONDS", "Name a running test in the log this often; 0 for never."
    )
    disabled = Setting(kinds.sources, (), "PATH|URL", "A list of disabled tests.", repeatable=True)
    platform = Setting(
        kinds.texts, (), "LABEL", "A platform label that holds on this machine.", repeatable=True
    )
    fail_on_flaky = Setting(
        kinds.switch, False, "", "Fail the job when a test passes only on a retry."
    )
    mode = Setting(
        kinds.choice("normal", "mem-leak-check", "rerun-disabled-tests"),
        "normal",
        "MODE",
        "normal, or for nightly jobs mem-leak-check or rerun-disabled-tests.",
    )
    leak_threshold = Setting(
        kinds.sizes,
        (),
        "PROBE=SIZE",
        "The least growth that counts for a probe of mem-leak-check, such as malloc=16MiB.",
        repeatable=True,
    )
    repeats = Setting(kinds.count, 50, "N", "How often rerun-disabled-tests runs each test.")
    time_budget = Setting(
        kinds.number, 3600.0, "SECONDS", "How long rerun-disabled-tests may take on a shard."
    )
    regression = Setting(
        kinds.texts,
        (),
        "GLOB",
        "Tests that measure speed. They run last and alone.",
        repeatable=True,
    )
    clocks = Setting(
        kinds.clock, None, "MHZ|auto", "Lock the GPUs' clocks while the regression tests run."
    )
    allow_unlocked = Setting(
        kinds.switch, False, "", "Run the regression tests even if the clocks cannot be locked."
    )
    lock_dir = Setting(
        kinds.path,
        None,
        "PATH",
        "Where this machine's jobs keep GPU leases and lock records. All must name the same one.",
    )
    baseline = Setting(
        kinds.path, None, "PATH", "The reference timings. Without it: gpushard-baseline.json."
    )
    tolerance = Setting(
        kinds.share, 0.05, "SHARE", "How much slower than its baseline a kernel may be: 0.05 or 5%."
    )
    problems = Setting(
        kinds.source, None, "PATH|URL", "Benchmark problems for the tests that take gpu_problem."
    )
    paths = Setting(
        kinds.paths, (), "PATH", "What to run when pytest is given no path.", repeatable=True
    )
    env = Setting(
        kinds.variables,
        (),
        "NAME=VALUE",
        "A variable for the tests, unless it is set.",
        repeatable=True,
    )
    runner = Setting(
        kinds.texts, (), "LABEL", "The runner of a config's jobs in a matrix.", repeatable=True
    )
    optional = Setting(
        kinds.switch, False, "", "In a matrix, let a config's jobs fail without failing the whole."
    )
    schedule = Setting(
        kinds.lines, (), "CRON", "In a matrix, tie a config's jobs to this cron.", repeatable=True
    )
    replay = Setting(
        kinds.path, None, "RECEIPT", "Run one worker's tests again, in order, up to its failure."
    )
    replay_until = Setting(kinds.text, None, "TEST", "The test that a replay ends with.")
    replay_worker = Setting(kinds.text, None, "WORKER", "The worker to replay, such as gw2.")
    tag = Setting(kinds.tags, (), "KEY=VALUE", "A label on receipts and results.", repeatable=True)
    dir = Setting(
        kinds.path, None, "PATH", "Where receipts and the history go. Without it: .gpushard."
    )
    history_runs = Setting(
        kinds.count, 200, "N", "How many CI runs the history keeps for each config and mode."
    )

    @property
    def alone(self) -> tuple[str, ...]:
        """Globs of all the tests that overlap no other."""
        return (*self.serial, *self.regression)
