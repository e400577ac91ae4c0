"""Every setting, declared once for its flag, its variable and its key in the table.

pytest imports this package even when the plugin is unused, so it stays light.
"""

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
    tag = Setting(kinds.tags, (), "KEY=VALUE", "A label on receipts and results.", repeatable=True)
    dir = Setting(
        kinds.path, None, "PATH", "Where receipts and the history go. Without it: .gpushard."
    )
    history_runs = Setting(
        kinds.count, 200, "N", "How many CI runs the history keeps for each config and mode."
    )
