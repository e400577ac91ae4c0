"""Read, lock and restore the clocks of each vendor's GPUs."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from pytest_gpushard.clocks.folder import Record, user_name
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.gpu import Device, nvml
from pytest_gpushard.gpu.device import (
    TIMEOUT_SECONDS,
    Vendor,
    ask,
    ask_json,
    number_at,
    text_at,
    value_at,
)
from pytest_gpushard.gpu.vendors import tool_environment
from pytest_gpushard.support.text import whole_number

_NO_PERMISSION = re.compile(r"permission|privilege|\broot\b|\bsudo\b", re.IGNORECASE)
_NOT_SUPPORTED = re.compile(r"not.supported|unsupported", re.IGNORECASE)

_TOLERANCE_MHZ = 10
_SETTLE_SECONDS = 1.0
_IDLE = 0x1

_T = TypeVar("_T")

_MAX_MHZ = 100_000


class ClockError(GpushardError):
    """A clock could not be read or changed. The message gives the cause and the fix."""


class Declined(ClockError):
    """The change was refused, so the clock is known to be unchanged."""


class Survey(NamedTuple):
    """A card's state before it is locked, and the clocks that it supports."""

    found: Record
    """The state to restore afterwards."""
    steps: Collection[int]
    """The supported clocks in MHz. Empty if the driver does not list them."""


class Setter(Protocol):
    """The interface to one vendor's clocks. Each method raises ``ClockError`` if it fails."""

    @property
    def tool(self) -> str:
        """Return the name of the vendor's program, which may need sudo."""

    def survey(self, card: Device) -> Survey:
        """Read the card's state, changing nothing. Raise if it could not be restored later."""

    def lock(self, record: Record, warn: Warn) -> None:
        """Set the clock to ``record.mhz``, and check that the change took effect."""

    def restore(self, record: Record) -> None:
        """Undo as much of ``lock`` as was done. It is safe to call twice."""


def label(card: Device | Record) -> str:
    """Return a card's name for messages, such as ``GPU 0 (GPU-5c1e...)``."""
    return f"GPU {card.index}" + (f" ({card.uuid})" if card.uuid else "")


def missing_permission(environ: Mapping[str, str], tool: str) -> str:
    """Return why ``change`` would lack permission, or "". This asks sudo, and runs no tool."""
    if os.geteuid() == 0:
        return ""
    program, sudo = _find(environ, tool), shutil.which("sudo", path=environ.get("PATH", ""))
    if sudo is None:
        return _needs_root(program, "there is no sudo")
    answer = _run(environ, sudo, "-n", "-l", program)
    if answer.status:
        return _needs_root(program, answer.text or "sudo does not allow it")
    return ""


class _AskTheTool(Exception):
    """NVML is missing, lacks the function or denies permission, so nvidia-smi must be used."""


class NvidiaSetter:
    """The ``Setter`` for NVIDIA. It turns persistence mode on, and locks the graphics clock."""

    tool = "nvidia-smi"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def survey(self, card: Device) -> Survey:
        """Read the card's persistence mode and supported clocks. Refuse a MIG instance."""
        if card.uuid.startswith("MIG-"):
            raise Declined("a MIG instance shares its clock with others. Use a whole GPU.")
        if not card.uuid.startswith("GPU-"):
            raise Declined("neither NVML nor nvidia-smi knows it. Check the driver.")
        is_off = self._is_persistent(card.uuid) is False
        found = Record.of(card, enables_persistence=is_off)
        return Survey(found, self._steps(card.uuid))

    def lock(self, record: Record, warn: Warn) -> None:
        """Lock the clock at ``record.mhz``, and wait until the card reports that clock."""
        uuid, mhz = record.uuid, record.mhz
        # Without persistence mode, the driver unloads between workers and forgets the lock.
        if record.enables_persistence:
            self._set(uuid, "nvmlDeviceSetPersistenceMode", (1,), "-pm", "1")
        flag = f"--lock-gpu-clocks={mhz},{mhz}"
        self._set(uuid, "nvmlDeviceSetGpuLockedClocks", (mhz, mhz), flag)
        # The driver cannot say whether a lock is set, so check the clock itself.
        deadline = time.monotonic() + _SETTLE_SECONDS
        while abs((seen := self._clock(uuid)) - mhz) > _TOLERANCE_MHZ:
            if time.monotonic() < deadline:
                time.sleep(0.05)
            elif seen < mhz and self._is_idle(uuid):
                warn(f"{uuid} idles at {seen} MHz, so its lock cannot be checked until it is busy.")
                return
            else:
                raise ClockError(
                    f"the driver accepted {mhz} MHz, but the clock reads {seen}. "
                    "Choose a lower clock, and check that nothing else sets it."
                )

    def restore(self, record: Record) -> None:
        """Unlock the clock, and turn persistence mode off if this lock turned it on."""
        uuid = record.uuid
        if record.mhz:
            self._set(uuid, "nvmlDeviceResetGpuLockedClocks", (), "-rgc")
        if record.enables_persistence and self._is_persistent(uuid) is not False:
            self._set(uuid, "nvmlDeviceSetPersistenceMode", (0,), "-pm", "0")

    def _set(self, uuid: str, function: str, values: tuple[int, ...], *flags: str) -> None:
        """Call NVML's ``function`` with ``values``, or else run nvidia-smi with ``flags``."""
        try:
            _through_nvml(uuid, lambda api, card: getattr(api, function)(card, *values))
        except _AskTheTool:
            # A refusal is read from the output, since some drivers may lack --error-on-warning.
            change(self._environ, self.tool, "-i", uuid, *flags)

    def _is_persistent(self, uuid: str) -> bool | None:
        """Return whether persistence mode is on, or None if the card has no such mode."""
        with suppress(_AskTheTool, ClockError):
            return bool(_through_nvml(uuid, lambda api, h: api.nvmlDeviceGetPersistenceMode(h)))
        return {"Enabled": True, "Disabled": False}.get(self._query(uuid, "gpu=persistence_mode"))

    def _steps(self, uuid: str) -> list[int]:
        def read(api: Any, card: Any) -> list[int]:
            memory = max(api.nvmlDeviceGetSupportedMemoryClocks(card), default=0)
            return list(api.nvmlDeviceGetSupportedGraphicsClocks(card, memory))

        with suppress(_AskTheTool, ClockError):
            return _through_nvml(uuid, read)
        lines = self._query(uuid, "supported-clocks=graphics").split()
        return [mhz for line in lines if (mhz := whole_number(line))]

    def _clock(self, uuid: str) -> int:
        with suppress(_AskTheTool, ClockError):
            return _through_nvml(
                uuid, lambda api, card: int(api.nvmlDeviceGetClockInfo(card, api.NVML_CLOCK_SM))
            )
        return whole_number(self._query(uuid, "gpu=clocks.sm")) or 0

    def _is_idle(self, uuid: str) -> bool:
        def read(api: Any, card: Any) -> bool:
            return bool(api.nvmlDeviceGetCurrentClocksThrottleReasons(card) & _IDLE)

        with suppress(_AskTheTool, ClockError):
            return _through_nvml(uuid, read)
        return self._query(uuid, "gpu=clocks_throttle_reasons.gpu_idle") == "Active"

    def _query(self, uuid: str, query: str) -> str:
        arguments = ("-i", uuid, f"--query-{query}", "--format=csv,noheader,nounits")
        return ask(self._environ, self.tool, *arguments).strip()


def _through_nvml(uuid: str, call: Callable[[Any, Any], _T]) -> _T:
    """Return ``call(pynvml, handle)`` for the card with this UUID, and translate NVML's errors."""
    if not nvml.is_installed():
        raise _AskTheTool
    import pynvml

    try:
        with nvml.Session():
            return call(pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            raise _AskTheTool from None
        # After these two errors, the change may or may not have been made.
        is_in_doubt = error.value in (pynvml.NVML_ERROR_TIMEOUT, pynvml.NVML_ERROR_UNKNOWN)
        kind = ClockError if is_in_doubt else Declined
        raise kind(
            f"NVML refused with code {error.value} ({error}). "
            "Locking needs a working driver, and a Volta or newer GPU."
        ) from None


class AmdSetter:
    """The ``Setter`` for AMD. It uses performance determinism, which only caps the clock."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    @cached_property
    def tool(self) -> str:
        """Return amd-smi if it answers, else rocm-smi."""
        return "amd-smi" if ask_json(self._environ, "amd-smi", "list", "--json") else "rocm-smi"

    def survey(self, card: Device) -> Survey:
        """Read the card's supported clocks. Refuse a card whose performance level is not auto."""
        # Undoing always selects auto, so any other level would be lost.
        if (level := self._level(card.index)) != "auto":
            raise Declined(
                f"something else has set its performance level to {level}. Set that to auto first."
            )
        return Survey(Record.of(card), self._steps(card.index))

    def lock(self, record: Record, warn: Warn) -> None:
        """Turn performance determinism on at ``record.mhz``, and check that it is on."""
        index, mhz = str(record.index), str(record.mhz)
        if self.tool == "amd-smi":
            change(self._environ, self.tool, "set", "-g", index, "--perf-determinism", mhz)
        else:
            change(self._environ, self.tool, "-d", index, "--setperfdeterminism", mhz)
        if "determinism" not in (level := self._level(record.index)):
            raise ClockError(
                f"{self.tool} left its performance level at {level}. "
                "Use a GPU that has performance determinism, outside a virtual machine."
            )

    def restore(self, record: Record) -> None:
        """Turn performance determinism off, if this lock turned it on."""
        if not record.mhz or "determinism" not in self._level(record.index):
            return
        index = str(record.index)
        if self.tool == "amd-smi":
            change(self._environ, self.tool, "reset", "-g", index, "--perf-determinism")
        else:
            change(self._environ, self.tool, "-d", index, "--resetperfdeterminism")
        if "determinism" in self._level(record.index):
            raise ClockError(f"{self.tool} left performance determinism on. Check the driver.")

    def _level(self, index: int) -> str:
        if self.tool == "amd-smi":
            level = text_at(self._metric(index, "--perf-level"), "perf_level")
        else:
            answer = ask_json(
                self._environ, self.tool, "-d", str(index), "--showperflevel", "--json"
            )
            level = text_at(answer, f"card{index}", "Performance Level")
        if not level:
            raise ClockError(
                "neither amd-smi nor rocm-smi gives its performance level. Check the driver."
            )
        return level.lower().removeprefix("amdsmi_dev_perf_level_")

    def _steps(self, index: int) -> range:
        if self.tool != "amd-smi":
            return range(0)
        clock = value_at(self._metric(index, "--clock"), "clock", "gfx_0")
        low, high = (
            number_at(clock, key, "value") or number_at(clock, key) or 0
            for key in ("min_clk", "max_clk")
        )
        return range(max(low, 1), min(high + 1, _MAX_MHZ))

    def _metric(self, index: int, flag: str) -> object:
        answer = ask_json(self._environ, "amd-smi", "metric", "-g", str(index), flag, "--json")
        rows = value_at(answer, "gpu_data") or answer
        return rows[0] if isinstance(rows, list) and rows else rows


class _Tile(NamedTuple):
    limits: tuple[int, int]
    steps: list[int]


class IntelSetter:
    """The ``Setter`` for Intel. It narrows the frequency range of each visible tile."""

    tool = "xpu-smi"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = tool_environment(environ)

    def survey(self, card: Device) -> Survey:
        """Read each visible tile's range and clocks. Refuse a tile that is already pinned."""
        tiles = {n: tile for n, tile in self._tiles(card.index).items() if n in card.tiles}
        if not tiles:
            raise ClockError("xpu-smi gives no frequency range for its tiles. Check the driver.")
        ranges = tuple((number, *tile.limits) for number, tile in tiles.items())
        if any(low >= high for _, low, high in ranges):
            raise Declined("something else has pinned its frequency. Widen the range first.")
        steps = set.intersection(*(set(tile.steps) for tile in tiles.values()))
        return Survey(Record.of(card, ranges=ranges), steps)

    def lock(self, record: Record, warn: Warn) -> None:
        """Pin each of the record's tiles at ``record.mhz``."""
        visible = {number for number, _, _ in record.ranges}
        try:
            for number, tile in self._tiles(record.index).items():
                if number in visible:
                    self._pin(record, number, tile)
        except Declined as error:
            raise ClockError(str(error)) from None  # An earlier tile may have been changed.

    def restore(self, record: Record) -> None:
        """Write back the range that each tile had before, since xpu-smi has no reset."""
        tiles = self._tiles(record.index)
        for number, low, high in record.ranges:
            if number in tiles and tiles[number].limits != (low, high):
                self._set(record.index, number, low, high)

    def _pin(self, record: Record, number: int, tile: _Tile) -> None:
        with suppress(ClockError):
            return self._set(record.index, number, record.mhz, record.mhz)
        # From version 2, xpu-smi wants the minimum below the maximum.
        below = max((step for step in tile.steps if step < record.mhz), default=record.mhz)
        return self._set(record.index, number, below, record.mhz)

    def _set(self, index: int, tile: int, low: int, high: int) -> None:
        place = ("-d", str(index), "-t", str(tile))
        change(self._environ, self.tool, "config", *place, "--frequencyrange", f"{low},{high}")
        after = self._tiles(index).get(tile)
        if after is None or after.limits != (low, high):
            raise ClockError(
                f"xpu-smi did not set tile {tile} to {low},{high} MHz. "
                f"Choose a clock that `xpu-smi config -d {index}` lists."
            )

    def _tiles(self, index: int) -> dict[int, _Tile]:
        answer = ask_json(self._environ, self.tool, "config", "-d", str(index), "-j")
        rows = value_at(answer, "tile_config_data")
        if not isinstance(rows, list):
            rows = []
        tiles = {}
        for row in rows:
            number = _numbers(row, "tile_id")  # The tile's number, or "card/tile".
            low, high = _numbers(row, "min_frequency"), _numbers(row, "max_frequency")
            steps = _numbers(row, "gpu_frequency_valid_options")
            if number and low and high:
                tiles[number[-1]] = _Tile((low[0], high[0]), steps)
        if not tiles:
            raise ClockError("xpu-smi gives no frequency range for it. Check the driver.")
        return tiles


def _numbers(row: object, key: str) -> list[int]:
    value = value_at(row, key)
    text = str(value) if isinstance(value, float) else text_at(row, key)
    return [int(each) for each in re.findall(r"(?<![-.\d])\d{1,5}(?!\d)", text)]


class _Answer(NamedTuple):
    status: int
    text: str

    @property
    def lacks_permission(self) -> bool:
        return _NO_PERMISSION.search(self.text) is not None


def change(environ: Mapping[str, str], tool: str, *arguments: str) -> None:
    """Run a command that changes a GPU. Raise ``Declined`` if it refuses, even with status 0."""
    program = _find(environ, tool)
    # Without root, rocm-smi calls plain sudo itself, which may wait for a password.
    answer = None
    if tool != "rocm-smi" or os.geteuid() == 0:
        answer = _run(environ, program, *arguments)
    if answer is None or answer.lacks_permission:
        sudo = shutil.which("sudo", path=environ.get("PATH", ""))
        if sudo is None:
            raise Declined(_needs_root(program, "there is no sudo"))
        answer = _run(environ, sudo, "-n", program, *arguments)
        if answer.status and answer.lacks_permission:
            raise Declined(_needs_root(program, answer.text))
    if answer.status or _NOT_SUPPORTED.search(answer.text):
        # A tool that was killed by a signal may already have made the change.
        kind = Declined if answer.status >= 0 else ClockError
        raise kind(
            f"`{tool} {' '.join(arguments)}` refused with status {answer.status} ({answer.text}). "
            "Use a GPU and a driver that allow it."
        )


def _needs_root(program: str, cause: str) -> str:
    return (
        f"changing clocks needs root ({cause}). Run as root (a container must also be privileged), "
        f"or add this line to sudoers: {user_name()} ALL=(root) NOPASSWD: {program}"
    )


def _find(environ: Mapping[str, str], tool: str) -> str:
    program = shutil.which(tool, path=environ.get("PATH", ""))
    if program is None:
        raise Declined(f"{tool} is not on PATH. Install it, or add its folder.")
    return os.path.abspath(program)


def _run(environ: Mapping[str, str], *command: str) -> _Answer:
    try:
        done = subprocess.run(
            command,
            env={**environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT_SECONDS,
            start_new_session=True,  # So that Ctrl-C cannot stop it halfway.
            check=False,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise ClockError(f"{command[0]} did not answer ({error}). Check the driver.") from None
    return _Answer(done.returncode, " ".join(done.stdout.decode(errors="replace").split())[:500])


SETTERS: dict[Vendor, Callable[[Mapping[str, str]], Setter]] = {
    "nvidia": NvidiaSetter,
    "amd": AmdSetter,
    "intel": IntelSetter,
}
