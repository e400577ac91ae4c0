"""Make the process of each worker: fork it from a warm parent if one suits it, or else spawn it."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from itertools import groupby
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

import pytest

from pytest_gpushard import walltime
from pytest_gpushard.compat.importlib_bootstrap import surround_imports
from pytest_gpushard.compat.pytest import marked_for_rewriting, plugin_modules
from pytest_gpushard.errors import Warn
from pytest_gpushard.known_libraries import VOUCHED
from pytest_gpushard.runner import supervisor
from pytest_gpushard.runner.core.faults import start_limit
from pytest_gpushard.runner.devices import JAX_PREALLOCATE, MASTER_PORT
from pytest_gpushard.runner.preload.conditions import unfit_variables
from pytest_gpushard.runner.preload.libraries import Project, package_of, recall, remember
from pytest_gpushard.runner.preload.parent import Fork, Import, Imported, Setup
from pytest_gpushard.runner.preload.watch import HiddenModules, ImportWatch, Refusal
from pytest_gpushard.runner.process import WorkerProcess
from pytest_gpushard.settings import Settings

Environment = Mapping[str, str]

_LAUNCHER = pytest.StashKey["Launcher"]()
_OUR_MODULES = ("pytest_gpushard.plugin.features", "pytest_gpushard.runner.worker")
_OUR_PLUGINS = ("pytest_gpushard", "pytest_rerunfailures", "xdist")
"""The plugins that a parent imports. We cannot vouch for others, so each worker imports those."""
_MAX_IMPORT_SECONDS = 300.0
_GRACE_SECONDS = 1.0
_FORK_SECONDS = 30.0


class Launcher:
    """Starts a run's worker processes and their warm parents, and kills them all at its end.

    One parent usually serves every worker. If a library reads a variable in which workers differ,
    such as the one that chooses a GPU, there is a parent for each value.
    """

    def __init__(
        self, settings: Settings, project: Project, plugins: Sequence[str], rewritten: Sequence[str]
    ) -> None:
        """``plugins`` are modules of pytest's plugins. It rewrites the asserts in ``rewritten``."""
        self.warn: Warn = lambda message: None
        self._project = project
        self._plugins = [*(x for x in plugins if package_of(x) in _OUR_PLUGINS), *_OUR_MODULES]
        self._rewritten = rewritten
        self._settings = settings
        self._folder = Path(tempfile.mkdtemp(prefix="gpushard-workers-"))
        # With one seed, a set of strings has the same order in every worker.
        self._hash_seed = secrets.randbits(32)
        self._processes: list[WorkerProcess] = []
        self._forks = supervisor.IS_SUPPORTED and settings.preload != "off"
        self._parents: list[WarmParent] = []
        self._expected: Sequence[Environment] = ()
        self._refused: set[str] = set()
        self._unsuited: set[str] = set()
        """Those of the refused modules over which a worker gave up."""
        self.libraries: list[str] = []
        """The modules to preload, in order."""
        self.explanations: dict[str, None] = {}
        """What kept the workers from starting sooner, for a verbose run."""
        self._is_first_run = False
        if self.learns:
            recalled = recall(settings)
            self._is_first_run = recalled is None
            self.learn(recalled or ())
        elif self._forks:
            self.libraries += dict.fromkeys(settings.preload)
        self._stop_watching: Callable[[], None] | None = None

    @staticmethod
    def of(config: pytest.Config, settings: Settings) -> "Launcher":
        """Return the run's launcher, and make it on the first call."""
        if _LAUNCHER not in config.stash:
            plugins, rewritten = plugin_modules(config), marked_for_rewriting(config)
            config.stash[_LAUNCHER] = Launcher(settings, Project.of(config), plugins, rewritten)
            config.add_cleanup(config.stash[_LAUNCHER].close)
        return config.stash[_LAUNCHER]

    @property
    def learns(self) -> bool:
        """Whether the libraries are the vouched ones that workers use, and not the user's list."""
        return supervisor.IS_SUPPORTED and self._settings.preload == "auto"

    def hash_seed_in(self, environment: Environment) -> int | None:
        """Return the hash seed of a worker with this environment, or None if it draws its own."""
        seed = environment.get("PYTHONHASHSEED", str(self._hash_seed))
        return int(seed) if seed.isdecimal() else None

    def start_early(self) -> None:
        """Start a parent now, so that it imports while this process loads its conftests.

        A conftest may set variables first. The parent is then started again, with those.

        In a first run, the parent imports the vouched modules as this process comes to them.
        Each worker loads the same conftests, and checks the result as it does for a stored list.
        """
        self._provide_for(os.environ)
        if self._is_first_run:
            watch = ImportWatch(HiddenModules([]), self._project, self._folder / "refusal")
            watch.on_likely = lambda module: self.learn([module])
            self._stop_watching = surround_imports(watch.around_import)
            return
        packages = set(map(package_of, self.libraries))

        @contextmanager
        def before_first_library(name: str) -> Iterator[None]:
            if package_of(name) in packages:
                self._settle_environment()
            yield

        self._stop_watching = surround_imports(before_first_library)

    def expect(self, environments: Sequence[Environment]) -> None:
        """Have parents ready for the workers that will start next."""
        self._settle_environment()
        self._expected = environments
        self.tend()

    def learn(self, modules: Collection[str]) -> None:
        """Preload the vouched ones of these modules, for the workers that start later."""
        if self.learns:
            known = {*self.libraries, *self._refused}
            new = [module for module in VOUCHED if module in modules and module not in known]
            self.libraries += new
            with self._surviving_a_parent():
                for parent in self._parents:
                    parent.preload(new)

    def fit_among(self, modules: Iterable[str]) -> list[str]:
        """Return those of the modules over which no worker has given up."""
        return [module for module in modules if module not in self._unsuited]

    def remember(self, used: Iterable[str]) -> None:
        """Keep, for the next run, the libraries that suited the workers of this one."""
        libraries = sorted(self.fit_among(used), key=VOUCHED.index)
        # An empty list is worth a file if it keeps the next run from making the same wrong guess.
        if self.learns and (libraries or self._unsuited or not self._is_first_run):
            remember(self._settings, libraries)

    def explain(self, module: str, reason: str) -> None:
        """Note why the default list lacks a module."""
        if self.learns:
            self.explanations[f"{module} is not preloaded, because {reason}"] = None

    def refuse(self, refusal: Refusal) -> None:
        """Replace the parents, since some of their modules did not suit a worker."""
        if not self._unsuited.issuperset(refusal.modules):
            self._unsuited.update(refusal.modules)
            self._drop(refusal)
            self._retire(self._parents)

    def tend(self) -> None:
        """Hear from the parents, end those that are not needed, and start those that are."""
        with self._surviving_a_parent():
            for parent in self._parents:
                for refusal in parent.take_refusals():
                    self._drop(refusal)
        # One that is still importing is not needed once another has proved to suit its workers.
        self._retire(
            parent
            for parent in self._parents
            if not parent.is_ready and not parent.has_forked and self._ready_for(parent.environment)
        )
        for environment in self._expected:
            self._provide_for(environment)

    def start(
        self,
        command: list[str],
        environment: Environment,
        wrapper: Sequence[str] = (),
        *,
        may_fork: bool,
        may_wait: bool,
    ) -> WorkerProcess:
        """Start a worker. With ``may_wait``, a parent that is still importing is waited for."""
        process, asked = self._new_process(), walltime.now()
        while may_fork and self._forks:
            self.tend()
            self._provide_for(environment)
            if parent := self._ready_for(environment):
                process.waited = walltime.now() - asked
                with self._surviving_a_parent():
                    parent.fork(process, command[-1], dict(environment))
                    return process
            if not may_wait:
                break
            time.sleep(0.002)
        process.spawn(command, environment, wrapper, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return process

    def kill_all(self) -> None:
        """Kill every process that was started, and wait a moment for them to be gone."""
        self._forks = False
        self._retire(self._parents)
        processes = [process for process in self._processes if hasattr(process, "popen")]
        self._processes = []
        for process in processes:
            process.kill()
        deadline = walltime.now() + _GRACE_SECONDS
        for process in processes:
            process.wait_for_all(deadline - walltime.now())

    def close(self) -> None:
        """Kill every process, and delete their files."""
        if self._stop_watching:
            self._stop_watching()
        self.kill_all()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ready_for(self, environment: Environment) -> "WarmParent | None":
        suited = (each for each in self._parents if each.is_ready and each.suits(environment))
        return next(suited, None)

    def _provide_for(self, environment: Environment) -> None:
        """Start a parent with this environment, unless there is one that can be expected to suit.

        Until a parent has imported everything, any variable in which workers differ may matter.
        """
        is_usual = not self.libraries or _is_alike(os.environ, environment)
        for parent in self._parents:
            is_proven = parent.is_ready or parent.has_forked
            is_likely = is_proven or is_usual or _is_alike(parent.environment, environment)
            if is_likely and parent.suits(environment):
                return
        if self._forks:
            if self.libraries and self._parents:
                self._explain_new_parent(self._parents[0].unfit_variables(environment))
            with self._surviving_a_parent():
                self._parents.append(WarmParent(self._new_process(), environment, self._setup()))
                self._parents[-1].preload(self.libraries)

    def _explain_new_parent(self, variables: Sequence[str]) -> None:
        if variables:
            self.explanations[f"another warm parent started, for {', '.join(variables)}"] = None

    def _setup(self) -> Setup:
        limit = start_limit(self._settings.timeout, self._settings.start_timeout or 0.0)
        return Setup(
            self._project,
            self._rewritten,
            self._plugins,
            min(limit, _MAX_IMPORT_SECONDS),
            os.getpid(),
        )

    def _settle_environment(self) -> None:
        """Start the early parent again if a conftest has changed a variable. This acts once."""
        stop_watching, self._stop_watching = self._stop_watching, None
        if stop_watching:
            stop_watching()
            if self.libraries and not self._is_first_run:
                self._retire(p for p in self._parents if not _is_alike(p.environment, os.environ))
            self._provide_for(os.environ)

    def _drop(self, refusal: Refusal) -> None:
        dropped = [module for module in self.libraries if module in refusal.modules]
        self._refused.update(refusal.modules)
        self.libraries = [module for module in self.libraries if module not in dropped]
        if dropped:
            self.explain(dropped[0], refusal.reason)
        # With "auto" the user has asked for nothing, and there is nothing to correct.
        if dropped and not self.learns:
            self.warn(
                f"{dropped[0]} is not preloaded, because {refusal.reason}. "
                f"Take {', '.join(dropped)} out of `preload`."
            )

    def _retire(self, parents: Iterable["WarmParent"]) -> None:
        for parent in list(parents):
            self._parents.remove(parent)
            parent.retire()

    @contextmanager
    def _surviving_a_parent(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._forks = False
            self._retire(self._parents)
            self.warn(
                f"the warm parent has failed ({error}), so each worker imports everything by "
                "itself. Set --gpushard-preload=off if this happens again."
            )

    def _new_process(self) -> WorkerProcess:
        self._processes.append(
            WorkerProcess(Path(tempfile.mkdtemp(dir=self._folder)), self._hash_seed)
        )
        return self._processes[-1]


def _is_alike(one: Environment, other: Environment) -> bool:
    """Return whether two environments differ only in the variables that we give each worker."""
    ours = (MASTER_PORT, JAX_PREALLOCATE)
    return all("GPUSHARD" in name or name in ours for name, _ in one.items() ^ other.items())


class WarmParent:
    """The controller's end of ``preload/parent.py``. Once it is dead, we get ``OSError``."""

    def __init__(
        self, process: WorkerProcess, environment: Mapping[str, str], setup: Setup
    ) -> None:
        self.process = process
        self.environment = dict(environment)
        self.has_forked = False
        self._after_imports: Mapping[str, str] = self.environment
        self._read: Set[str] = set()
        self._unanswered: deque[int] = deque()
        """The number of modules in each request that it has not answered."""
        self._import_timeout = setup.import_timeout
        self._busy_since = walltime.now()
        self.connection, other_end = Pipe()
        with other_end:
            serve = "__import__('pytest_gpushard.runner.preload.parent', fromlist='_').serve"
            statement = (
                f"__import__('sys').path[:] = {list(map(str, sys.path))!a};"
                f"exec({serve}({other_end.fileno()}))"
            )
            quiet = subprocess.DEVNULL
            process.spawn(
                [sys.executable, "-u", "-c", statement],
                environment,
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                pass_fds=[other_end.fileno()],
            )
        self.connection.send(setup)

    @property
    def is_ready(self) -> bool:
        """Whether it has dealt with every module that it was asked to import."""
        return not self._unanswered

    def suits(self, environment: Mapping[str, str]) -> bool:
        """Return whether its imports so far would have been the same in this environment."""
        return not self.unfit_variables(environment)

    def unfit_variables(self, environment: Mapping[str, str]) -> list[str]:
        """Return the variables that keep it from suiting this environment."""
        return unfit_variables(environment, self.environment, self._after_imports, self._read)

    def preload(self, modules: Iterable[str]) -> None:
        """Ask it to import some modules, package by package, and do not wait for that."""
        if self.is_ready:
            self._busy_since = walltime.now()
        for _, group in groupby(modules, package_of):
            self.connection.send(Import(names := list(group)))
            self._unanswered.append(len(names))

    def take_refusals(self) -> list[Refusal]:
        """Read its answers since the last call, and return those that refuse a module."""
        refusals: list[Refusal] = []
        while self._unanswered and self.connection.poll():
            answer: Imported = self._receive()
            self._unanswered.popleft()
            self._busy_since = walltime.now()
            self._read, self._after_imports = answer.read, answer.environment
            refusals += answer.refusals
        # A parent times its imports itself, but it can also hang in a library's fork handler.
        if self._unanswered:
            trials = self._unanswered[0] + 1
            if walltime.now() - self._busy_since > trials * self._import_timeout + _FORK_SECONDS:
                raise ConnectionError("it does not answer")
        return refusals

    def fork(self, worker: WorkerProcess, statement: str, environment: Mapping[str, str]) -> None:
        """Make a worker's process, which runs the statement."""
        self.has_forked = True
        (its_input, our_output), (our_input, its_output) = os.pipe(), os.pipe()
        life, its_life = os.pipe()
        try:
            self.connection.send(
                Fork(statement, environment, os.getcwd(), worker.status_file, worker.refusal_file)
            )
            with socket.fromfd(
                self.connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM
            ) as line:
                socket.send_fds(line, [b"."], [its_input, its_output, 2, its_life])
            worker.popen = ForkedProcess(self._receive(), our_output, our_input, life, worker)
        except BaseException:
            for descriptor in (our_output, our_input, life):
                os.close(descriptor)
            raise
        finally:
            for descriptor in (its_input, its_output, its_life):
                os.close(descriptor)

    def retire(self) -> None:
        """End it. Its workers go on."""
        self.connection.close()
        if not self.has_forked:
            self.process.kill()

    def _receive(self) -> Any:
        with suppress(EOFError):
            if self.connection.poll(_FORK_SECONDS):
                return self.connection.recv()
        raise ConnectionError("it does not answer")


class ForkedProcess:
    """Stands for ``Popen`` where the process, a worker's supervisor, is not our own child.

    We cannot wait for such a process. It holds the other end of the ``life`` pipe until it exits.
    """

    def __init__(self, pid: int, stdin: int, stdout: int, life: int, worker: WorkerProcess) -> None:
        self.pid = pid
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self.returncode: int | None = None
        self._life = life
        self._status_file = worker.status_file
        self._lock = threading.Lock()
        os.set_blocking(life, False)

    def poll(self) -> int | None:
        """Return None while it runs, and 0 if it lived to see its worker end."""
        with self._lock, suppress(BlockingIOError):
            if self.returncode is None and not os.read(self._life, 1):
                self.returncode = 0 if self._status_file.exists() else -signal.SIGKILL
                os.close(self._life)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Wait for it to exit, or raise ``TimeoutExpired``."""
        started = walltime.now()
        while (status := self.poll()) is None:
            if timeout is not None and walltime.now() - started > timeout:
                raise subprocess.TimeoutExpired("a forked worker", timeout)
            time.sleep(0.002)
        return status

    def send_signal(self, number: int) -> None:
        """Send it a signal, unless it has exited."""
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Send it SIGKILL."""
        self.send_signal(signal.SIGKILL)
