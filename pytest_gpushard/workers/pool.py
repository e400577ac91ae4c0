"""Start workers, watch them, and see each one out."""

import pickle
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_gpushard import _compat, clock
from pytest_gpushard.model import PARALLEL, Phase
from pytest_gpushard.reports.text import duration
from pytest_gpushard.workers import bootstrap
from pytest_gpushard.workers.devices import device_environment
from pytest_gpushard.workers.feature import Feature
from pytest_gpushard.workers.messages import Message
from pytest_gpushard.workers.process import WorkerProcess
from pytest_gpushard.workers.run import Run
from pytest_gpushard.workers.worker import Slot, Worker

_TICK_SECONDS = 0.1
_LEAST_SECONDS = 30.0
"""However short the timeout, a worker has this long to start and to leave."""
_EXIT_SECONDS = 10.0
"""How long a process may take to exit once its pytest has finished."""
_GRACE_SECONDS = 1.0
"""How long an interrupted worker has to tear its fixtures down."""


class Pool(Feature):
    """All callbacks are made in the controller's main thread."""

    def __init__(
        self,
        run: Run,
        on_message: Callable[[Worker, Message], None],
        on_down: Callable[[Worker, bool], None],
        on_change: Callable[[], None],
    ) -> None:
        self._run = run
        self._on_message, self._on_down, self._on_change = on_message, on_down, on_change
        self.phase = PARALLEL
        self.slots = [Slot(number) for number in range(run.worker_count)]
        self._by_name: dict[str, Worker] = {}
        self._vacancies = list(self.slots)
        self._with_survivors: list[WorkerProcess] = []
        self._closed = threading.Event()
        self._folder = Path(tempfile.mkdtemp(prefix="gpushard-stacks-"))
        run.config.add_cleanup(self._close)

    @property
    def workers(self) -> list[Worker]:
        """Those whose process may still exist."""
        return list(self._by_name.values())

    def start(self, slot: Slot) -> None:
        self._vacancies = [slot]
        self.xdist.start_worker(slot.number)

    def enter(self, phase: Phase) -> None:
        """Go on to a phase of one worker."""
        self.phase, self.slots = phase, [Slot(0)]

    def worker_of(self, node: Any) -> Worker:
        return self._by_name[node.gateway.id]

    def dismiss(self, worker: Worker) -> None:
        if worker.state == "starting":
            worker.process.kill()
        else:
            worker.node.shutdown()
        worker.state, worker.slot.is_closed = "leaving", True
        worker.since = clock.now()

    def pytest_xdist_setupnodes(self, config: pytest.Config) -> None:
        self.xdist = _compat.XdistController(config, self._crashed)
        _compat.end_rerun_connections_with_workers(config)
        threading.Thread(target=self._tick, name="gpushard-watch", daemon=True).start()

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        slot = self._vacancies.pop(0)
        process = WorkerProcess(_compat.process_of(gateway), self._folder / gateway.id)
        slot.worker = self._by_name[gateway.id] = Worker(gateway.id, slot, process)
        environment = self._run.environment_of(self.phase)
        environment |= device_environment(self._run, self.phase, slot.number, len(self.slots))
        channel = gateway.remote_exec(bootstrap)
        channel.send(environment)
        channel.waitclose()

    def pytest_configure_node(self, node: Any) -> None:
        worker = self.worker_of(node)
        worker.node = node
        channel = node.gateway.newchannel()
        channel.setcallback(lambda data: self.xdist.post(partial(self._receive, worker, data)))
        node.workerinput["gpushard_channel"] = channel
        node.workerinput["gpushard_settings"] = pickle.dumps(self._run.settings)
        node.workerinput["gpushard_handover"] = pickle.dumps(
            self._run.handover | {"devices": self._run.devices}
        )
        node.workerinput["gpushard_has_company"] = len(self.slots) > 1
        node.workerinput["gpushard_stacks"] = str(worker.process.stacks_file)

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error is None:
            self._see_out(self.worker_of(node), crashed=False)

    def pytest_keyboard_interrupt(self) -> None:
        self._stop_all()

    def pytest_internalerror(self) -> None:
        self._stop_all()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._stop_all()

    def _receive(self, worker: Worker, data: bytes) -> None:
        self._on_message(worker, pickle.loads(data))

    def _crashed(self, node: Any, error: object) -> None:
        worker = self._by_name.get(node.gateway.id)
        if worker is None or worker.state == "gone":
            return
        if worker.state != "leaving" or worker.activity:
            self._run.config.hook.pytest_testnodedown(node=node, error=error)
        self._see_out(worker, crashed=True)

    def _see_out(self, worker: Worker, *, crashed: bool) -> None:
        """Its slot stays taken until the process is gone, and with it its GPU memory."""
        self._on_down(worker, crashed)
        worker.state = "gone"
        if crashed:
            worker.process.kill()
        worker.node.ensure_teardown()

        def wait() -> None:
            if not worker.process.wait(_EXIT_SECONDS):
                worker.process.kill()
                worker.process.wait(_EXIT_SECONDS)
            self.xdist.post(partial(self._exited, worker))

        threading.Thread(target=wait, name="gpushard-wait", daemon=True).start()

    def _exited(self, worker: Worker) -> None:
        del self._by_name[worker.name]
        worker.slot.worker = None
        # A server that one worker's fixture started may still be serving the others.
        if worker.process.has_survivors:
            self._with_survivors.append(worker.process)
        self._on_change()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self.xdist.post(partial(self._watch, clock.now()))

    def _watch(self, now: float) -> None:
        """``now`` is when the tick was queued: every message from before then has been read."""
        for worker in self.workers:
            if worker.state == "gone" or worker.overdue:
                continue
            if worker.process.has_exited:
                # A child that inherited its pipe would keep us from hearing of the death.
                worker.process.kill()
            elif overdue := self._overdue(worker, now):
                worker.overdue = overdue
                worker.process.dump_stacks()
                worker.process.kill()
        self._on_change()

    def _overdue(self, worker: Worker, now: float) -> str:
        settings = self._run.settings
        if worker.state == "starting":
            name, limit = "start-timeout", settings.start_timeout
            limit = limit or (
                max(_LEAST_SECONDS, 10 * settings.timeout) if settings.timeout else 3600.0
            )
        elif worker.activity:
            name, limit = "timeout", settings.timeout
        else:
            is_limited = settings.timeout and worker.state == "leaving"
            name, limit = "time for leaving", is_limited and max(settings.timeout, _LEAST_SECONDS)
        if limit and now - worker.since > limit:
            return f"was killed after {duration(limit)}, the {name}"
        return ""

    def _stop_all(self) -> None:
        self._closed.set()
        processes = [worker.process for worker in self.workers]
        for process in processes:
            process.interrupt()
        deadline = clock.now() + _GRACE_SECONDS
        while clock.now() < deadline and not all(each.has_finished for each in self.workers):
            time.sleep(0.01)
        for process in (*processes, *self._with_survivors):
            process.kill()
        self._by_name.clear()
        self._with_survivors.clear()

    def _close(self) -> None:
        self._stop_all()
        shutil.rmtree(self._folder, ignore_errors=True)
