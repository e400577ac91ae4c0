"""Our uses of the private API of pytest-xdist, and of execnet, which starts its processes."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest


def worker_specs(config: pytest.Config) -> Sequence[Any]:
    """Return the execnet spec of each of the first workers, in the order of the slots."""
    session: Any = config.pluginmanager.get_plugin("dsession")
    specs: Sequence[Any] = session.nodemanager.specs
    return specs


def session_status(node: Any) -> int | None:
    """Return the status of a worker's session, once that has finished."""
    status: int | None = getattr(node, "workeroutput", {}).get("exitstatus")
    return status


def send_command(node: Any, name: str, arguments: Mapping[str, object]) -> None:
    """Send a worker a command over xdist's own channel."""
    node.sendcommand(name, **arguments)


def disconnect(node: Any) -> None:
    """Close the connection to a worker, which lets its process exit."""
    node.ensure_teardown()


class XdistController:
    """Takes the starting, replacing and ending of workers over from xdist's session.

    ``launch`` starts each worker's process. It gets execnet's spec and command, and returns a
    ``Popen`` or the like.
    """

    def __init__(
        self,
        config: pytest.Config,
        launch: Callable[[Any, list[str]], Any],
        on_crash: Callable[[Any, object], None],
    ) -> None:
        session: Any = config.pluginmanager.get_plugin("dsession")
        self._session = session
        group = session.nodemanager.group
        make_gateway = group.makegateway

        def start(spec: Any) -> Any:
            with starting_processes_with(partial(launch, spec)):
                return make_gateway(spec)

        def errordown(node: Any, error: object) -> None:
            on_crash(node, error)
            session._active_nodes.discard(node)

        def finished(node: Any) -> None:
            config.hook.pytest_testnodedown(node=node, error=None)
            output = node.workeroutput
            session.shouldstop = session.shouldstop or output["shouldfail"] or output["shouldstop"]
            session._active_nodes.discard(node)

        log_collect_report, logged = session.worker_collectreport, set()

        def collect_report(node: Any, rep: pytest.CollectReport) -> None:
            # A later worker meets the same errors again.
            if not (session.sched.has_pending and (rep.nodeid, rep.outcome) in logged):
                logged.add((rep.nodeid, rep.outcome))
                log_collect_report(node, rep)

        session.worker_collectreport = collect_report
        group.makegateway = start
        session.worker_errordown = errordown
        session.worker_workerfinished = finished
        session.worker_internal_error = lambda node, formatted_error: None
        session.worker_gpushard = lambda call: call()
        # Its loop ends when no node is left, which would be between two phases.
        session._active_nodes.add(self)

    @property
    def is_stopping(self) -> bool:
        """Whether the run is ending early, as after ``--maxfail``."""
        return bool(self._session.shuttingdown or getattr(self._session, "shouldstop", False))

    def post(self, call: Callable[[], None]) -> None:
        """From any thread, have the main loop call a function, in turn with its own events."""
        self._session.queue.put(("gpushard", {"call": call}))

    def start_worker(self, slot: int) -> None:
        """Start a worker from the spec of a slot's first one."""
        manager = self._session.nodemanager
        spec = copy.copy(manager.specs[slot])
        spec.id = None
        manager.group.allocate_id(spec)
        self._session._active_nodes.add(manager.setup_node(spec, self._session.queue.put))

    def log_report(self, node: Any, report: pytest.TestReport) -> None:
        """Log a worker's report as xdist does, which also counts towards ``--maxfail``."""
        self._session.worker_testreport(node, report)

    def stop(self) -> None:
        """Make the run end early."""
        self._session.triggershutdown()

    def release(self) -> None:
        """Let the main loop end."""
        self._session._active_nodes.discard(self)


class XdistWorker:
    """Takes the running of tests over from xdist's plugin in a worker."""

    def __init__(self, config: pytest.Config) -> None:
        plugins = config.pluginmanager.get_plugins()
        self._interactor: Any = next(p for p in plugins if type(p).__name__ == "WorkerInteractor")

    def take_over(
        self,
        on_command: Callable[[str, dict[str, Any]], None],
        on_report: Callable[[dict[str, Any]], None],
    ) -> None:
        """Divert the controller's commands and the tests' reports to these functions."""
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
        """Tell xdist which item is running, since it checks each report against that."""
        self._interactor.item_index = index


@contextmanager
def starting_processes_with(start: Callable[[list[str]], Any]) -> Iterator[None]:
    """Have ``start`` take the place of ``Popen`` for the processes that execnet starts.

    It gets execnet's command, whose last word is a Python statement. What it returns needs the
    ``stdin``, ``stdout``, ``wait`` and ``kill`` of a ``Popen``.
    """
    from execnet import gateway_base, gateway_io

    def create_io(spec: Any, execmodel: Any) -> Any:
        io = object.__new__(gateway_io.Popen2IOMaster)
        io.popen = process = start(gateway_io.popen_args(spec))
        gateway_base.Popen2IO.__init__(io, process.stdin, process.stdout, execmodel)
        return io

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gateway_io, "create_io", create_io)
        yield
