"""Measure code coverage in each shard, and combine it in the merge."""
