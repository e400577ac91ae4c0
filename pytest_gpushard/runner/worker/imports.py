"""Tell the controller when this worker began to import, and which libraries suit a warm parent."""

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.runner.api import Feature, WorkerConfig
from pytest_gpushard.runner.core.messages import ImportTimes
from pytest_gpushard.runner.preload.watch import ImportWatch
from pytest_gpushard.runner.reads import watch_reads
from pytest_gpushard.runner.worker.channel import send


class ImportReporter(Feature):
    """Is made before the worker's first conftest is loaded, and reports once it has collected."""

    def __init__(self, config: pytest.Config, *, learns: bool) -> None:
        self._config = config
        self._began = walltime.now()
        watch = ImportWatch.join(config)
        watch_reads(config).add_read_by_libraries(watch.variables if watch else ())
        self._suited = watch.suited if watch and learns else {}

    @pytest.hookimpl(tryfirst=True)  # Before xdist says that this worker is ready.
    def pytest_collection_finish(self) -> None:
        if WorkerConfig.of(self._config):
            send(self._config, ImportTimes(self._began, self._suited))
