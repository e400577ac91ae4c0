"""Send a worker's messages to the controller, and pack pytest's reports for that way."""

import marshal
import pickle
from collections.abc import Mapping
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.runner.api import Feature, WorkerConfig
from pytest_gpushard.runner.core.protocol import ImportTimes, Message
from pytest_gpushard.runner.failures import text_of
from pytest_gpushard.runner.preload.watch import ImportWatch
from pytest_gpushard.runner.reads import watch_reads

_ATOMS = frozenset({str, int, float, bool, bytes, complex, type(None)})
_CONTAINERS = (list, tuple, set, frozenset)


def send(config: pytest.Config, message: Message) -> None:
    """Send a message from the worker that ``config`` belongs to."""
    vars(config)["workerinput"]["gpushard_channel"].send(pickle.dumps(message))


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


def pack_report(data: Mapping[str, Any]) -> bytes:
    """Return a report as bytes. A value of a type that is not built in travels as its text.

    pickle would keep such values, but would make the controller import NumPy or torch.
    """
    properties = [
        (_plain(name), value if _is_plain(value) else text_of(value))
        for name, value in data.get("user_properties") or ()
    ]
    return marshal.dumps(_plain({**data, "user_properties": properties}))


def unpack_report(packed: bytes) -> dict[str, Any]:
    """Return the report that ``pack_report`` turned into bytes."""
    data: dict[str, Any] = marshal.loads(packed)
    return data


def _plain(value: Any) -> Any:
    if type(value) in _ATOMS:
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    for kind in _CONTAINERS:
        if isinstance(value, kind):
            return kind(map(_plain, value))
    return text_of(value)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in _CONTAINERS:
        return all(map(_is_plain, value))
    return type(value) in _ATOMS
