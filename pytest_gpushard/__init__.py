"""Shard, isolate and verify pytest suites on scarce GPUs."""

__version__ = "0.1.0"
