"""A pytest plugin that times the recording of conditions, which is too quick to show otherwise."""

import os
import time

from pytest_gpushard.conditions.plugin import Recorder


def timed(method):
    def call(*arguments):
        started = time.perf_counter()
        method(*arguments)
        seconds.append(time.perf_counter() - started)

    return call


seconds = []
Recorder._enter_test = timed(Recorder._enter_test)
Recorder._end_attempt = timed(Recorder._end_attempt)


def pytest_sessionfinish():
    with open(os.environ["RECORDING_LOG"], "a") as log:
        print(sum(seconds), file=log)
