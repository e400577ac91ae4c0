"""Carry each xdist worker's events to the controller, over a channel of our own."""

import pickle
from functools import partial
from typing import Any

from pytest_gpushard import _compat
from pytest_gpushard.plugin.run import Run

_EVENTS = ("collected", "attempted", "warn")


class WorkerLink:
    def __init__(self, run: Run) -> None:
        self._channel = run.config.workerinput["gpushard_channel"]  # type: ignore[attr-defined]
        for name in _EVENTS:
            getattr(run, name).listen(partial(self._send, name))

    def _send(self, name: str, value: object) -> None:
        self._channel.send(pickle.dumps((name, value)))


class ControllerLink:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_manifest = False

    def pytest_configure_node(self, node: Any) -> None:
        post = _compat.controller_inbox(self._run.config)
        channel = node.gateway.newchannel()
        channel.setcallback(lambda message: post(partial(self._receive, message)))
        node.workerinput["gpushard_channel"] = channel
        node.workerinput["gpushard_settings"] = pickle.dumps(self._run.settings)

    def _receive(self, message: bytes) -> None:
        name, value = pickle.loads(message)
        if name == "collected":
            if self._has_manifest:
                return
            self._has_manifest = True
        getattr(self._run, name)(value)
