"""Every use of the private API of pytest, xdist and rerunfailures.

``tests/test_compat.py`` names whatever has moved.
"""

import copy
import inspect
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest


def has_option(parser: pytest.Parser, flag: str) -> bool:
    groups = [*parser._groups, parser._anonymous]
    return any(flag in option.names() for group in groups for option in group.options)


def rootdir_for(config: pytest.Config, paths: Sequence[str]) -> Path:
    """The rootdir that pytest would have chosen for these path arguments."""
    from _pytest.config.findpaths import determine_setup

    known = config.known_args_namespace
    arguments: dict[str, Any] = {
        "inifile": known.inifilename,
        "override_ini": known.override_ini,
        "args": paths,
        "rootdir_cmd_arg": known.rootdir or None,
        "invocation_dir": config.invocation_params.dir,
    }
    accepted = inspect.signature(determine_setup).parameters
    return determine_setup(**{name: arguments[name] for name in accepted})[0]


def collect_in_full_under_last_failed(config: pytest.Config) -> None:
    """Make ``--lf`` choose after collection only, as it does with explicit paths."""
    if config.pluginmanager.has_plugin("lfplugin-collwrapper"):
        config.pluginmanager.unregister(name="lfplugin-collwrapper")


def tear_down_for(session: pytest.Session, following: pytest.Item | None) -> None:
    """End the fixtures that ``following`` does not share."""
    session._setupstate.teardown_exact(following)


def tear_down_quietly(session: pytest.Session, following: pytest.Item | None) -> None:
    """As ``tear_down_for``, after a test whose failures are excused."""
    pytest.CallInfo.from_call(lambda: tear_down_for(session, following), "teardown")


def run_once(item: pytest.Item, following: Any, *, log: bool) -> list[pytest.TestReport]:
    """Set up, call and tear down a test that may have run before.

    Give its parent as ``following`` to keep every fixture but the test's own.
    """
    from _pytest.runner import runtestprotocol

    item._report_sections.clear()
    if vars(item).pop("_instance", None) is not None:
        # A method gets a new instance of its class each time.
        vars(item)["_obj"] = None
    return runtestprotocol(item, log=log, nextitem=following)


def process_of(gateway: Any) -> "subprocess.Popen[bytes]":
    popen: subprocess.Popen[bytes] = gateway._io.popen
    return popen


class XdistController:
    """xdist's session, with the replacing of workers left to us."""

    def __init__(self, config: pytest.Config, on_crash: Callable[[Any, object], None]) -> None:
        session: Any = config.pluginmanager.get_plugin("dsession")
        self._session = session

        def errordown(node: Any, error: object) -> None:
            on_crash(node, error)
            session._active_nodes.discard(node)

        session.worker_errordown = errordown
        session.worker_gpushard = lambda call: call()
        # Its loop ends when no node is left, which would be between two phases.
        session._active_nodes.add(self)

    @property
    def is_stopping(self) -> bool:
        return bool(self._session.shuttingdown or getattr(self._session, "shouldstop", False))

    def post(self, call: Callable[[], None]) -> None:
        """From any thread, have the main loop call a function, in turn with its own events."""
        self._session.queue.put(("gpushard", {"call": call}))

    def start_worker(self, slot: int) -> None:
        manager = self._session.nodemanager
        spec = copy.copy(manager.specs[slot])
        spec.id = None
        manager.group.allocate_id(spec)
        self._session._active_nodes.add(manager.setup_node(spec, self._session.queue.put))

    def log_report(self, node: Any, report: pytest.TestReport) -> None:
        self._session.worker_testreport(node, report)

    def stop(self) -> None:
        self._session.triggershutdown()

    def release(self) -> None:
        """Let the main loop end."""
        self._session._active_nodes.discard(self)


class XdistWorker:
    """xdist's plugin in a worker, with the running of tests left to us."""

    def __init__(self, config: pytest.Config) -> None:
        plugins = config.pluginmanager.get_plugins()
        self._interactor: Any = next(p for p in plugins if type(p).__name__ == "WorkerInteractor")

    def take_over(
        self,
        on_command: Callable[[str, dict[str, Any]], None],
        on_report: Callable[[dict[str, Any]], None],
    ) -> None:
        send = self._interactor.sendevent

        def sendevent(name: str, **arguments: Any) -> None:
            if name == "testreport":
                on_report(arguments["data"])
            elif name not in ("logstart", "logfinish"):
                send(name, **arguments)

        self._interactor.sendevent = sendevent
        self._interactor.channel.setcallback(
            lambda command: on_command(*command), endmarker=("shutdown", {})
        )

    def point_at(self, index: int) -> None:
        self._interactor.item_index = index


def forbid_reruns_here(item: pytest.Item) -> None:
    """Make pytest-rerunfailures take this attempt for the last."""
    if hasattr(item, "execution_count"):
        item.execution_count = 1 << 30


def delays_reruns(item: pytest.Item) -> bool:
    if not hasattr(item, "execution_count"):
        return False
    from pytest_rerunfailures import get_reruns_delay

    return bool(get_reruns_delay(item))


def count_earlier_failures(config: pytest.Config, nodeid: str, failures: int) -> None:
    """pytest-rerunfailures counts only crashes across processes. Tell it of the other failures."""
    if database := getattr(config, "failures_db", None):
        for _ in range(failures - database.get_test_failures(nodeid)):
            database.add_test_failure(nodeid)


def hasten_rerun_counts(config: pytest.Config) -> None:
    """Its workers send small packets for each test, which TCP would hold back for 40 ms."""
    import socket

    if connection := getattr(getattr(config, "failures_db", None), "sock", None):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
