"""Start, watch and kill the worker processes, and turn what they do into scheduler inputs."""

import os
import pickle
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.rerunfailures import end_rerun_connections_with_workers
from pytest_gpushard.compat.xdist import (
    XdistController,
    disconnect,
    send_command,
    session_status,
    worker_specs,
)
from pytest_gpushard.decode import encode
from pytest_gpushard.model import WorkerRecord
from pytest_gpushard.runner.api import LAST_WORDS, Feature, Run, WorkerConfig
from pytest_gpushard.runner.core import protocol
from pytest_gpushard.runner.core.balance import allocate
from pytest_gpushard.runner.core.faults import EXIT_SECONDS
from pytest_gpushard.runner.core.protocol import ImportTimes
from pytest_gpushard.runner.core.slots import Dispatcher
from pytest_gpushard.runner.devices import MASTER_PORT, OUR_PORT, Gpus
from pytest_gpushard.runner.ending import running_in
from pytest_gpushard.runner.launcher import Launcher
from pytest_gpushard.runner.process import WorkerProcess
from pytest_gpushard.work import PARALLEL, Launch, Manifest, Phase, Stop

_TICK_SECONDS = 0.1
_GRACE_SECONDS = 1.0
"""How long an interrupted worker has to tear its fixtures down."""


@dataclass
class _Connection:
    """A worker's process, and xdist's object for talking to it."""

    slot: int
    port: str
    process: WorkerProcess
    record: WorkerRecord
    began_importing: float | None = None
    node: Any = None
    is_released: bool = False
    unread: list[bytes] = field(default_factory=list)
    """The messages that came after the run was stopped."""
    outbox: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    """Commands are sent from this thread, because a hung worker does not read its pipe."""

    @property
    def has_finished(self) -> bool:
        return session_status(self.node) is not None or self.process.status is not None

    def stacks_when_interrupted(self) -> str:
        """Return where an interrupt found the worker. One that has ignored it dies of this."""
        for message in map(pickle.loads, self.unread):
            if isinstance(message, Stop):
                return message.details
        self.process.dump_stacks()
        return self.process.stacks()

    def describe_end(self) -> protocol.ProcessEnd:
        description = self.process.describe_exit()
        # A suite may leave through os._exit, with the status of its pytest.
        is_clean = self.process.status in (0, session_status(self.node) or 0)
        stacks = self.process.stacks()
        return protocol.ProcessEnd(description, is_clean, stacks, self._last_words())

    def _last_words(self) -> dict[str, Any]:
        """Return the attachments that the worker has left for the case of its death."""
        try:
            name, make = pickle.loads(self.process.stacks_file.with_name(LAST_WORDS).read_bytes())
            return {name: encode((make(),))}
        except Exception:  # It ran no test, or died as it wrote them.
            return {}


class Pool(Feature):
    """The worker processes of a run. It calls ``report`` with each input, in the main thread."""

    def __init__(
        self, run: Run, dispatcher: Dispatcher, report: Callable[[protocol.Input], None]
    ) -> None:
        self._run = run
        self._dispatcher = dispatcher
        self._report = report
        self._connections: dict[str, _Connection] = {}
        self._first_names: dict[int, str] = {}
        self._starts: list[protocol.Start] = []
        """The workers that xdist is about to ask for."""
        self._closed = threading.Event()
        self._main_thread = threading.current_thread()
        self._launcher = Launcher.of(run.config, run.settings)
        self._launcher.warn = run.warn
        self._used_libraries: dict[str, None] = {}
        run.events.collected.listen(self._expect_later_rounds)
        run.config.add_cleanup(self._stop_all)

    def node_of(self, worker: str) -> Any:
        """Return xdist's object for a worker."""
        return self._connections[worker].node

    def start(self, action: protocol.Start) -> None:
        """Start a worker for a slot."""
        self._starts = [action]
        self.xdist.start_worker(action.slot)

    def send(self, action: protocol.Send) -> None:
        """Send a command. If the worker has just died it is dropped, and the news is on its way."""
        connection = self._connections[action.worker]
        connection.outbox.submit(send_command, connection.node, action.command, action.arguments)

    def kill(self, action: protocol.Kill) -> None:
        """Kill a worker, and all the processes that its tests started."""
        process = self._connections[action.worker].process
        if action.dump_stacks:
            process.dump_child_stacks()
            process.dump_stacks()
        process.kill()

    def release(self, action: protocol.Release) -> None:
        """Disconnect from a worker, and report ``Exited`` once its process is gone."""
        connection = self._connections[action.worker]
        connection.is_released, process = True, connection.process
        if action.has_crashed:
            process.kill()
        connection.outbox.submit(disconnect, connection.node)
        connection.outbox.shutdown(wait=False)

        def wait() -> None:
            was_killed = not action.has_crashed and not process.wait(EXIT_SECONDS)
            if action.kill_children or process.status != 0:
                process.kill()
                process.wait_for_all(EXIT_SECONDS)
            end = None if action.has_crashed else connection.describe_end()
            self.xdist.post(partial(self._exited, protocol.Exited(action.worker, end, was_killed)))

        threading.Thread(target=wait, name="gpushard-wait", daemon=True).start()

    @pytest.hookimpl(wrapper=True)
    def pytest_xdist_setupnodes(self, config: pytest.Config) -> Generator[None, Any, Any]:
        results = yield  # The suite's own hook may choose each worker's devices.
        self.xdist = XdistController(config, self._launch, self._crashed)
        end_rerun_connections_with_workers(config)
        self._gpus = Gpus(self._run)
        # Ranks that meet at the user's one port would collide, whichever GPUs they have.
        ports = (spec.env.get(MASTER_PORT, os.getenv(MASTER_PORT)) for spec in worker_specs(config))
        machine = self._gpus.machine._replace(keeps_apart=not any(ports))
        self._dispatcher.gpu_memory = self._run.seams.gpu_memory
        self._starts = self._dispatcher.first_starts(machine)
        self._expect((PARALLEL, *start) for start in self._starts)
        threading.Thread(target=self._tick, name="gpushard-watch", daemon=True).start()
        return results

    @pytest.hookimpl(tryfirst=True)  # Before the hooks of other plugins read the worker's id.
    def pytest_configure_node(self, node: Any) -> None:
        run, name = self._run, node.gateway.id
        connection = self._connections[name]
        connection.node = node
        channel = node.gateway.newchannel()

        def forward(data: bytes | None) -> None:
            if data and self._closed.is_set():  # xdist's loop has ended.
                connection.unread.append(data)
            self.xdist.post(partial(self._receive, name, data))

        channel.setcallback(forward, endmarker=None)
        slots, stacks_file = len(self._dispatcher.slots), connection.process.stacks_file
        worker = WorkerConfig(
            name, run.settings, run.started, run.devices, run.shared, run.phase, slots, stacks_file
        )
        node.workerinput["gpushard_config"] = pickle.dumps(worker)
        node.workerinput["gpushard_channel"] = channel
        # Suites pick a port or a GPU by this number, so it stays below the number of workers.
        node.workerinput["workerid"] = self._first_names.setdefault(connection.slot, name)

    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        if connection := self._connections.get(node.gateway.id):
            now = walltime.now()
            seconds = connection.process.waited + now - (connection.began_importing or now)
            connection.record = connection.record._replace(
                ready=round(now, 3), import_seconds=round(seconds, 3)
            )

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error is None:
            self._report(protocol.SessionEnded(node.gateway.id))

    def pytest_keyboard_interrupt(self) -> None:
        self._interrupt_all()
        for name, (key, _) in list(self._run.running.items()):
            if connection := self._connections.get(name):
                stacks = connection.stacks_when_interrupted()
                self._run.events.doing(running_in(key, stacks, self._run.config.rootpath))
        self._kill_all()

    def pytest_internalerror(self) -> None:
        if threading.current_thread() is self._main_thread:
            self._stop_all()
        else:
            # xdist could not read a worker's message, and its main loop would carry on.
            reason = "xdist could not read a worker's message. The error is shown above."
            self.xdist.post(partial(pytest.exit, reason, pytest.ExitCode.INTERNAL_ERROR))

    @pytest.hookimpl(tryfirst=True)  # Before xdist's hook, which would wait for hung workers.
    def pytest_sessionfinish(self) -> None:
        self._stop_all()
        if self._dispatcher.has_begun:
            self._launcher.remember(self._used_libraries)

    def _launch(self, spec: Any, command: list[str]) -> Any:
        phase, asked = self._run.phase, walltime.now()
        slot, launch = self._starts.pop(0)
        launch, environment = self._complete(phase, slot, launch)
        port = ""
        # A lone worker needs none, and a suite may take the variable for a sign of torchrun.
        if self._run.worker_count > 1 and MASTER_PORT not in environment:
            port = environment[MASTER_PORT] = environment[OUR_PORT] = self._free_port()
        # Waiting for a parent would hold up the results of the workers that are running tests.
        is_idle = all(worker.state != "working" for worker in self._dispatcher.workers.values())
        process = self._launcher.start(
            command, environment, launch.wrapper, may_fork=launch.may_fork, may_wait=is_idle
        )
        record = WorkerRecord(
            spec.id,
            launched=round(asked, 3),
            ended=0.0,
            phase=phase.name,
            forked=process.is_forked,
            hash_seed=self._launcher.hash_seed_in(environment),
        )
        self._connections[spec.id] = _Connection(slot, port, process, record)
        self._report(protocol.Launched(spec.id, slot))
        return process.popen

    def _complete(self, phase: Phase, slot: int, launch: Launch) -> tuple[Launch, dict[str, str]]:
        """Add the features' and the user's wishes to a launch. Return it, and its environment."""
        spec = worker_specs(self._run.config)[slot]
        launch = self._run.launch_in(phase, launch)
        if spec.python or spec.chdir:  # A parent has our Python and our folder.
            launch = launch._replace(may_fork=False)
        return launch, {
            **os.environ,
            "GPUSHARD_NEW_WORKER": "learning" if self._launcher.learns else "plain",
            **launch.variables,
            **self._gpus.variables_for(slot, launch, os.environ | spec.env),
            **spec.env,
        }

    def _free_port(self) -> str:
        """Return a port that nothing uses now, and that no living worker was given."""
        taken = {connection.port for connection in self._connections.values()}
        while True:
            with socket.socket() as probe:
                try:
                    probe.bind(("", 0))
                except OSError:  # A sandbox forbids it, so no test can listen either.
                    return "0"
                if (port := str(probe.getsockname()[1])) not in taken:
                    return port

    def _expect(self, starts: Iterable[tuple[Phase, int, Launch]]) -> None:
        """Have warm parents ready for these workers."""
        launches = (self._complete(*start) for start in starts)
        self._launcher.expect([environment for launch, environment in launches if launch.may_fork])

    def _expect_later_rounds(self, manifest: Manifest) -> None:
        sizes = Counter(map(manifest.round_of, manifest.phases))
        self._expect(
            (phase, slot, launch)
            for (phase, needs), tests in sorted(sizes.items())
            if phase != PARALLEL
            for slot, launch in enumerate(allocate(needs, self._dispatcher.machine)[:tests])
        )

    def _note_imports(self, connection: _Connection | None, times: ImportTimes) -> None:
        if connection:
            connection.began_importing = times.began
            connection.record = connection.record._replace(libraries=times.libraries)
        self._used_libraries |= dict.fromkeys(times.libraries)
        # An import in the background would disturb the tests that must run alone.
        if self._run.phase == PARALLEL:
            self._launcher.learn(times.libraries)

    def _forget(self, name: str) -> None:
        record = self._connections.pop(name).record
        libraries = {
            each: record.libraries[each] for each in self._launcher.fit_among(record.libraries)
        }
        self._run.events.worker_ended(
            record._replace(ended=round(walltime.now(), 3), libraries=libraries)
        )

    def _receive(self, name: str, data: bytes | None) -> None:
        """Take a message from a worker, or None for the end of its channel."""
        if data is not None:
            message = pickle.loads(data)
            if isinstance(message, ImportTimes):
                self._note_imports(self._connections.get(name), message)
            else:
                self._report(protocol.Received(name, message))
            return
        # xdist reports no crash that follows the end of the worker's session.
        connection = self._connections.get(name)
        if connection and session_status(connection.node) is not None:
            self._crashed(connection.node, None)

    def _crashed(self, node: Any, error: object) -> None:
        name = node.gateway.id
        connection = self._connections.get(name)
        if connection is None or connection.is_released:
            return
        if refusal := connection.process.refusal():
            self._launcher.refuse(refusal)
            self._report(protocol.GaveUp(name))
            return
        if traceback := getattr(error, "formatted", ""):  # An exception ended its pytest.
            self._report(protocol.Crashed(name, protocol.ProcessEnd("raised an error"), traceback))
            return
        worker = self._dispatcher.workers[name]
        if worker.state != "leaving" or worker.activity:
            self._run.config.hook.pytest_testnodedown(node=node, error=error)
        self._report(protocol.Crashed(name, connection.describe_end()))

    def _exited(self, event: protocol.Exited) -> None:
        self._forget(event.worker)
        self._report(event)

    def _tick(self) -> None:
        # Each tick carries the time of the last. If this process was frozen, the messages that
        # arrived meanwhile are then read before their tests can look overdue.
        last = walltime.now()
        while not self._closed.wait(_TICK_SECONDS):
            self.xdist.post(partial(self._watch, last))
            last = walltime.now()

    def _watch(self, queued_at: float) -> None:
        if self._run.sick_gpu:  # The running tests may hang on it, so they are not waited for.
            raise pytest.Session.Failed
        self._launcher.tend()
        living = []
        for name, connection in list(self._connections.items()):
            process = connection.process
            if connection.is_released:
                continue
            if process.killed_at:
                # A process that is stuck in a GPU driver outlasts even SIGKILL.
                if queued_at - process.killed_at > EXIT_SECONDS:
                    self._crashed(connection.node, "it cannot be killed")
            elif process.status is not None or process.has_died_in_wrapper():
                # A child that inherited its pipe would keep us from hearing of the death.
                process.kill()
            else:
                living.append(name)
        self._report(protocol.Tick(living, queued_at))

    def _stop_all(self) -> None:
        """Interrupt every worker, and kill those that have not ended a moment later."""
        self._interrupt_all()
        self._kill_all()

    def _interrupt_all(self) -> None:
        self._closed.set()
        connections = list(self._connections.values())
        for connection in connections:
            connection.process.interrupt()
        deadline = walltime.now() + _GRACE_SECONDS
        while walltime.now() < deadline and not all(each.has_finished for each in connections):
            time.sleep(0.01)

    def _kill_all(self) -> None:
        self._launcher.kill_all()
        for name in list(self._connections):
            self._forget(name)
