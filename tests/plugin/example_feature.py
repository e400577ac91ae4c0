"""A whole feature, for a model: it counts the threads that are alive after each test.

In a real feature, the last class and function would stand in ``plugin.py``.
"""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import pytest

from pytest_gpushard.keys import split_key
from pytest_gpushard.merge_api import Artifact, MergeFeature, Refreshed
from pytest_gpushard.model import Attachment
from pytest_gpushard.runner.api import Feature

THREADS = Attachment("threads", int)
VERSION = 1


class Document(NamedTuple):
    configs: Mapping[str, Mapping[str, int]]


def counts_in(results):
    return {each.key: count for each in results.finals for count in THREADS.of(each)}


class ThreadCounts(Artifact):
    name, title = "threads", "list of thread counts"

    def takes(self, results):
        return bool(counts_in(results))

    def refresh(self, old, groups, tables):
        configs = dict(old.read(Document, VERSION, "Delete it.").configs) if old else {}
        for results in groups:
            config = results.group.config
            counts = configs.get(config, {})
            if table := tables.get(config):  # Forget the files that are gone.
                counts = {key: counts[key] for key in counts if split_key(key)[0] in table.files}
            # A run may have chosen some tests, as with -k, so the others keep their counts.
            configs[config] = counts | counts_in(results)
        return Refreshed.of(Document(configs), VERSION, f"{sum(map(len, configs.values()))} counts")


class ThreadReport(MergeFeature):
    artifact = ThreadCounts()

    def lines(self, results):
        return [f"{key} left {count} threads" for key, count in counts_in(results).items()]

    def data(self, results):
        return {"threads": counts_in(results)}


class ThreadCounter(Feature):
    def __init__(self, run):
        self._run = run

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        finally:
            self._run.attach(THREADS, threading.active_count())


def where_tests_run(run):
    yield ThreadCounter(run)
