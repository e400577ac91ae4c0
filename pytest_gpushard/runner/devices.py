"""Tell the allocator which GPUs there are, and apply the share that it gives a worker.

``Gpus`` works in the controller, and ``device_features`` returns the parts that work in a worker.
"""

import json
import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import pytest

from pytest_gpushard.compat.xdist import worker_specs
from pytest_gpushard.gpu import (
    Device,
    choosing_variables,
    devices_in,
    usable_at_once,
    visibility,
)
from pytest_gpushard.gpu.health import is_missing_device
from pytest_gpushard.runner.api import Feature, Run
from pytest_gpushard.runner.channel import send
from pytest_gpushard.runner.core.balance import Machine
from pytest_gpushard.runner.core.protocol import ChoosesGpus
from pytest_gpushard.support import audit
from pytest_gpushard.support.text import plural
from pytest_gpushard.work import CONTEXT_BYTES, Launch

MEMORY_FRACTION = "GPUSHARD_MEMORY_FRACTION"
MASTER_PORT = "MASTER_PORT"
"""Where the ranks of a distributed test meet. Workers that overlap each have their own."""
OUR_PORT = "_GPUSHARD_PORT"
_NARROWING = "_GPUSHARD_NARROWING"
JAX_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_JAX_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
"""The old name, which every release reads, and the new one. Given both, JAX runs on the CPU."""
_JAX_CHOICES = (JAX_PREALLOCATE, *_JAX_FRACTIONS, "XLA_PYTHON_CLIENT_ALLOCATOR")
_OUR_JAX_FRACTION = "_GPUSHARD_JAX_FRACTION"
_FIX = 'Set devices = "all" (--gpushard-devices=all) to leave the choice to the suite.'


class Narrowing(NamedTuple):
    """The variables that choose a worker's devices, before and after we set them.

    None stands for an unset variable. A worker needs both to notice that its suite has made another
    choice, and then to take our choice back.
    """

    before: dict[str, str | None]
    after: dict[str, str | None]

    @classmethod
    def receive(cls) -> "Narrowing | None":
        """Take this out of a worker's environment, so that a nested run does not inherit it."""
        text = os.environ.pop(_NARROWING, None)
        return cls(*json.loads(text)) if text else None


class Gpus:
    """Translates between the machine's devices and the numbers by which the allocator knows them.

    A user pins a slot with ``--tx popen//env:NAME=VALUE``, or in ``pytest_xdist_setupnodes``.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._devices = list(run.devices)
        gpus = tuple(range(len(run.devices)))
        usable = tuple(map(run.devices.index, usable_at_once(run.devices)))
        names, pins = choosing_variables(run.devices), {}
        for slot, spec in enumerate(worker_specs(run.config)):
            if pin := {name: spec.env[name] for name in names if name in spec.env}:
                pins[slot] = tuple(map(self._place_of, devices_in(os.environ | pin)))
        spreads = run.settings.devices == "spread"
        self.machine = Machine(run.worker_count, gpus, usable, spreads, pins)._replace(
            memory=min((device.memory_bytes for device in self._devices), default=0),
            caps_memory=run.settings.memory_share,
        )

    def variables_for(self, slot: int, launch: Launch, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that give one worker its devices, and its share of their memory.

        ``given`` are the variables that it has from the user.
        """
        devices = [self._devices[gpu] for gpu in launch.devices]
        variables: dict[str, str] = {}
        if slot not in self.machine.pins and launch.devices != self.machine.gpus:
            variables |= _narrow_to(devices)
        is_capped = self.machine.caps_memory
        return variables | memory_variables(devices, launch.sharers, given, is_capped=is_capped)

    def _place_of(self, device: Device) -> int:
        """Return a pinned device's place in our list. One that the caller hid is added to it."""
        if _identity(device) not in map(_identity, self._devices):
            self._devices.append(device)
        return list(map(_identity, self._devices)).index(_identity(device))


def _identity(device: Device) -> Hashable:
    """Return what identifies a device, however a variable names it."""
    return device.index, device.uuid, device.tiles


def _narrow_to(devices: Sequence[Device]) -> dict[str, str]:
    changes = visibility(devices, os.environ)
    before = {name: os.environ.get(name) for name in choosing_variables(devices)}
    return changes | {_NARROWING: json.dumps(Narrowing(before, {**before, **changes}))}


def memory_variables(
    own: Sequence[Device], sharers: int, given: Mapping[str, str], *, is_capped: bool
) -> dict[str, str]:
    """Return the variables that make a worker leave memory for the others on its GPUs."""
    if sharers == 1:
        return {}
    if not is_capped:
        # JAX would take three quarters of the GPU at once. The others take what they need.
        return {} if any(map(given.get, _JAX_CHOICES)) else {JAX_PREALLOCATE: "false"}
    fraction = memory_fraction(min(device.memory_bytes for device in own), sharers)
    limits = {MEMORY_FRACTION: str(fraction), "CUPY_GPU_MEMORY_LIMIT": f"{fraction:.0%}"}
    chosen = next(filter(given.get, _JAX_FRACTIONS), None)
    if chosen is None:
        return limits | {_JAX_FRACTIONS[0]: str(fraction), _OUR_JAX_FRACTION: str(fraction)}
    with suppress(ValueError):  # JAX reports a value that is no number.
        limits[chosen] = str(min(fraction, float(given[chosen])))
    return limits


def keep_one_jax_fraction() -> None:
    """Take our limit for JAX back when the suite sets its own under the other name.

    Call it in a worker, before the first conftest.
    """
    old, new = _JAX_FRACTIONS
    ours = os.environ.pop(_OUR_JAX_FRACTION, None)

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        name, value = map(os.fsdecode, arguments)
        if name == new and value and os.environ.get(old) == ours:
            del os.environ[old]

    if ours:
        audit.listen(["os.putenv"], note)


def memory_fraction(memory_bytes: int, sharers: int) -> float:
    """Return each worker's even share of a GPU's memory, after their CUDA contexts."""
    usable = 1 - CONTEXT_BYTES * sharers / memory_bytes if memory_bytes else 0.9
    return max(round(usable / sharers, 2), 0.01)


def device_features(run: Run) -> list[Feature]:
    """Return the features that a worker needs for its GPUs."""
    features = [MemoryShare(), GpuCountCheck(run), PortWatch(run)]
    if narrowing := Narrowing.receive():
        features.append(OwnChoiceWatch(run, narrowing))
    return features


class OwnChoiceWatch(Feature):
    """Notices a suite that chooses a GPU itself, in a worker that we have already given one.

    A suite that sets a visibility variable gets what it set: our other variables are taken back,
    since AMD's would override it or be applied on top. A suite that asks for a GPU by an index
    that the worker lacks fails, and is told why.
    """

    def __init__(self, run: Run, narrowing: Narrowing) -> None:
        self._run = run
        self._narrowing = narrowing
        self._is_in_force = True
        self._has_run_a_test = False
        self._look()  # The first conftests have been imported.

    # Each hook comes before the suite's own, which may start CUDA and so fix the choice.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._look()

    def pytest_collectstart(self) -> None:
        self._look()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._look()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self) -> None:
        # A later test's fixture may patch a variable for that test alone, which is no choice
        # for the worker. If the change lasts, the next test's set-up finds it.
        if not self._has_run_a_test:
            self._look()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self.pytest_fixture_setup()
        self._has_run_a_test = True

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        if call.excinfo:
            self._explain(call.excinfo.value)

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._explain(excinfo.value)

    def _look(self) -> None:
        if not self._is_in_force:
            return
        before, after = self._narrowing
        chosen = [name for name, value in after.items() if os.environ.get(name) != value]
        if not chosen:
            return
        self._is_in_force = False
        for name, value in before.items():
            if name in chosen:
                continue
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        send(self._run.config, ChoosesGpus())
        self._run.warn(
            f"the suite sets {' and '.join(chosen)} after gpushard has given each worker its GPU. "
            "The suite's value stands, but it could count only that GPU, so all workers may now "
            f"be on the same one. {_FIX}"
        )

    def _explain(self, error: BaseException) -> None:
        if self._is_in_force and is_missing_device(error):
            self._run.warn(
                "the suite asked for a GPU that its worker cannot see. gpushard gives each "
                "parallel worker one GPU, which has index 0 whatever the worker's number. "
                f"{_FIX} Mark a test that needs several GPUs with gpus(n)."
            )


class PortWatch(Feature):
    """Notices a suite that chooses the port of its ranks, which all its workers then share."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._ours = os.environ.pop(OUR_PORT, None)

    def pytest_collection_finish(self) -> None:
        if self._ours and os.environ.get(MASTER_PORT) != self._ours:
            self._ours = None
            send(self._run.config, ChoosesGpus())

    @pytest.hookimpl(tryfirst=True)  # After the fixtures, and before the test.
    def pytest_runtest_call(self) -> None:
        self.pytest_collection_finish()


class GpuCountCheck(Feature):
    """Warns when the user's choice for a worker leaves a ``gpus(n)`` test with too few."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(trylast=True)  # After the skip marks, and the fixtures that may choose.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item not in self._run.rules.phases or (mark := item.get_closest_marker("gpus")) is None:
            return
        (wanted,) = *mark.args, *mark.kwargs.values()
        if self._count < wanted:
            self._run.warn(
                f"a test marked gpus({wanted}) runs with {plural(self._count, 'GPU')}, since the "
                "suite or an xdist spec has chosen its worker's devices. Leave that choice to "
                "gpushard, or run such tests in a step of their own with -n 0."
            )

    @cached_property
    def _count(self) -> int:
        return len(devices_in(os.environ))


class MemoryShare(Feature):
    """Applies a worker's share to torch, once the tests have imported it.

    That starts CUDA, so it waits for the test's fixtures, which may yet choose a device.
    """

    def __init__(self) -> None:
        self._fraction = float(os.environ.get(MEMORY_FRACTION, 0))

    @pytest.hookimpl(tryfirst=True)  # Before the test itself allocates.
    def pytest_runtest_call(self) -> None:
        if not self._fraction or (torch := sys.modules.get("torch")) is None:
            return
        fraction, self._fraction = self._fraction, 0.0
        for backend in (getattr(torch, name, None) for name in ("cuda", "xpu")):
            limit = getattr(backend, "set_per_process_memory_fraction", None)
            if backend and limit and backend.is_available():
                for device in range(backend.device_count()):
                    limit(fraction, device)
