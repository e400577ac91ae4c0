"""Time a call: warm up, take samples in rounds, and retake the rounds that throttling spoiled.

The timer is the device events of a framework that the test has started, or else the host's clock.
Between rounds, NVML gives an NVIDIA card's clock and throttling. Nothing here changes a device.
"""

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from uuid import UUID

from pytest_gpushard.gpu import Device, nvml
from pytest_gpushard.gpu.health import CudaDriver
from pytest_gpushard.model import Timing

Call = Callable[[], object]
Now = Callable[[], float]

_FLUSH_BYTES = 256 * 2**20  # Several times any L2 cache.
_MOST_FLUSHES = 8
_LONG_QUEUE = 20
_SHORTEST_HOST_SAMPLE = 1e-3
_LARGEST_BATCH = 2**16

_POWER_CAP = "software power cap"
_THROTTLES = {
    0x04: _POWER_CAP,
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_STEP_MHZ = 15
_MIN_SAMPLES = 5
_ROUNDS = 10
_MAX_RETAKES = 2
"""How many extra rounds may be taken for each planned round."""

_CHEAPEST_SAMPLE = 5e-5  # In seconds. Limits the number of samples if the clock reads 0.
_WARM_UP_STRETCH = 0.025


@dataclass(frozen=True)
class Place:
    """The device that the calls run on, as the framework describes it."""

    model: str
    uuid: str = ""


class Timer(Protocol):
    """The interface for timing one function, which the timer was given when it was created."""

    name: str
    place: Place | None
    """The device that the calls run on, or None for the CPU."""

    def sample(self, count: int) -> list[float]:
        """Return ``count`` timings of one call, in seconds. The device is idle afterwards."""


@dataclass(frozen=True)
class Reading:
    """A card's clock and throttling at one moment. A value that cannot be read is 0."""

    mhz: int = 0
    reasons: int = 0
    """NVML's bit mask of the reasons why the clock is held down."""

    def faults(self, locked_mhz: int) -> list[str]:
        """Return the reasons why a sample taken at this moment is spoiled, if any."""
        faults = [words for bit, words in _THROTTLES.items() if self.reasons & bit]
        if locked_mhz and self.mhz and abs(self.mhz - locked_mhz) > _STEP_MHZ:
            faults.append(f"a clock of {self.mhz} MHz, not the locked {locked_mhz} MHz")
        return faults


@dataclass(frozen=True)
class _Round:
    """The samples that were taken between two readings of the card."""

    seconds: list[float]
    mhz: int
    faults: tuple[str, ...]
    usable: bool


@dataclass(frozen=True)
class _Budget:
    """The seconds to spend on warming up, and on taking samples."""

    warm_up: float
    samples: float


_CPU = _Budget(0.02, 0.175)
_LOCKED = _Budget(0.1, 0.5)
# A heavy kernel starts at the boost clock, and slows by a tenth once the power cap catches it.
_UNLOCKED = _Budget(0.7, 0.5)


def measure(
    fn: Callable[[], object],
    devices: Sequence[Device],
    locked_mhz: int = 0,
    *,
    now: Now = time.perf_counter,
) -> Timing:
    """Time ``fn``, which is called many times. ``devices`` are those that this process sees."""
    timer = _choose_timer(fn, now)
    device = watched = None
    if timer.place:
        device = watched = _find(timer.place, devices)
        model = timer.place.model
        if device and device.model:
            model = device.model
        budget = _LOCKED if locked_mhz else _UNLOCKED
    else:
        model, budget = "cpu", _CPU
        if locked_mhz:  # The call may use the GPU through a library that we do not know.
            watched = next((each for each in devices if each.vendor == "nvidia"), None)

    with _watch(watched) as read:
        planned, size = _plan(budget.samples / _warm_up(timer, budget.warm_up, now))
        rounds = _take_rounds(timer, read, locked_mhz, planned, size)

    kept = [each for each in rounds if each.usable]
    if len(kept) * 2 < planned or len(kept) * size < _MIN_SAMPLES:
        kept = rounds[:planned]  # Too few were usable, so report the first ones as spoiled.
    seconds = [sample for each in kept for sample in each.seconds]
    low, median, high = statistics.quantiles(seconds, method="inclusive")
    return Timing(
        median=median,
        spread=(high - low) / median if median else 0.0,
        samples=len(seconds),
        timer=timer.name,
        device=model,
        driver=device.driver if device else "",
        observed_mhz=statistics.median_low(each.mhz for each in kept),
        retaken=(len(rounds) - planned) * size,
        spoiled=_why_spoiled(kept),
    )


def _find(place: Place, devices: Sequence[Device]) -> Device | None:
    """Return the device with this UUID, else the first of this model, else the only device."""
    for device in devices:
        if place.uuid and _bare(device.uuid) == _bare(place.uuid):
            return device
    for device in devices:
        if device.model == place.model:
            return device
    return devices[0] if len(devices) == 1 else None


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")


def _warm_up(timer: Timer, seconds: float, now: Now) -> float:
    """Run the call for ``seconds`` to settle the clock. Return the seconds that a sample costs."""
    count = 1
    while True:
        started = now()
        timer.sample(count)
        cost = max((now() - started) / count, _CHEAPEST_SAMPLE)
        seconds -= cost * count
        if seconds <= 0:
            return cost
        count = max(1, int(_WARM_UP_STRETCH / cost))


def _plan(affordable: float) -> tuple[int, int]:
    """Return how many rounds to take, and how many samples in each."""
    samples = max(_MIN_SAMPLES, round(affordable))
    size = max(1, samples // _ROUNDS)
    return samples // size, size


def _take_rounds(
    timer: Timer, read: Callable[[], Reading], locked_mhz: int, planned: int, size: int
) -> list[_Round]:
    """Take rounds until ``planned`` of them are usable, or the retakes run out."""
    # Unlocked, a heavy kernel runs at the power cap for as long as it runs. That is its speed,
    # and more samples would only heat the card.
    tolerated = set() if locked_mhz else {_POWER_CAP}
    rounds: list[_Round] = []
    before = read()
    for _ in range(planned * (1 + _MAX_RETAKES)):
        seconds = timer.sample(size)
        after = read()
        faults = tuple(dict.fromkeys(before.faults(locked_mhz) + after.faults(locked_mhz)))
        rounds.append(_Round(seconds, after.mhz, faults, usable=tolerated.issuperset(faults)))
        if sum(each.usable for each in rounds) == planned:
            break
        before = after
    return rounds


def _why_spoiled(rounds: Sequence[_Round]) -> str:
    faults = Counter(fault for each in rounds for fault in each.faults)
    if not faults:
        return ""
    spoiled = sum(len(each.seconds) for each in rounds if each.faults)
    total = sum(len(each.seconds) for each in rounds)
    causes = " and ".join(fault for fault, _ in faults.most_common(2))
    return f"{spoiled} of {total} samples were taken under {causes}"


@contextmanager
def _watch(device: Device | None) -> Iterator[Callable[[], Reading]]:
    """Give a function that reads ``device``. Its readings are empty if NVML cannot read it."""
    with ExitStack() as cleanup:
        read: Callable[[], Reading] = Reading
        if device and device.vendor == "nvidia":
            with suppress(ImportError):
                import pynvml

                with suppress(pynvml.NVMLError):
                    cleanup.enter_context(nvml.Session())
                    # By index: a MIG instance has its own UUID, but runs on its card's clock.
                    read = partial(_read, pynvml.nvmlDeviceGetHandleByIndex(device.index))
        yield read


def _read(handle: Any) -> Reading:
    import pynvml

    mhz = 0
    with suppress(pynvml.NVMLError):
        mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
    # Older drivers and bindings know only the second name.
    for name in ("Event", "Throttle"):
        with suppress(pynvml.NVMLError, AttributeError):
            return Reading(mhz, getattr(pynvml, f"nvmlDeviceGetCurrentClocks{name}Reasons")(handle))
    return Reading(mhz)


def _choose_timer(fn: Call, now: Now) -> Timer:
    """Call ``fn`` once, which may compile it and start a framework, and pick its timer."""
    if arrays := _jax_arrays(fn()):
        jax = sys.modules["jax"]
        jax.block_until_ready(arrays)
        device = next(iter(arrays[0].devices()))
        place = None if device.platform == "cpu" else Place(device.device_kind)
        return HostTimer(lambda: jax.block_until_ready(fn()), now, place)
    events = _torch_events() or _cupy_events()
    return EventTimer(fn, events) if events else HostTimer(fn, now)


class HostTimer:
    """Time calls by the host's clock.

    Very short calls are timed in batches, or the cost of reading the clock would dominate.
    """

    name = "host"

    def __init__(self, fn: Call, now: Now, place: Place | None = None) -> None:
        self.place = place
        self._fn = fn
        self._now = now
        self._batch = 1
        while self._batch < _LARGEST_BATCH and self._time_batch() < _SHORTEST_HOST_SAMPLE:
            self._batch *= 2

    def sample(self, count: int) -> list[float]:
        """Time ``count`` batches, and return the seconds per call in each."""
        return [self._time_batch() / self._batch for _ in range(count)]

    def _time_batch(self) -> float:
        fn, calls = self._fn, range(self._batch)
        started = self._now()
        for _ in calls:
            fn()
        return self._now() - started


@dataclass(frozen=True)
class _Events:
    """The functions that timing needs from a framework, on its current device and stream."""

    library: str
    place: Place
    create: Callable[[], Any]
    is_reached: Callable[[Any], bool]
    milliseconds: Callable[[Any, Any], float]
    flush: Call
    synchronize: Call


class EventTimer:
    """Time each call on the device, with the L2 cache flushed before it.

    The host queues a call while the device is still flushing. If the device finishes first, the
    sample includes its wait for the launch, so later samples get a longer flush.
    """

    def __init__(self, fn: Call, events: _Events) -> None:
        self.name = events.library
        self.place: Place | None = events.place
        self._fn = fn
        self._events = events
        self._flushes = 1
        events.flush()  # The first flush loads a kernel, so keep it out of the samples.
        events.synchronize()

    def sample(self, count: int) -> list[float]:
        """Queue ``count`` calls between pairs of events, and return the seconds of each."""
        events = self._events
        pairs = [(events.create(), events.create()) for _ in range(count)]
        events.flush()  # The queue is empty, so the host needs a head start.
        for start, end in pairs:
            for _ in range(self._flushes):
                events.flush()
            start.record()
            self._fn()
            end.record()
        if count >= _LONG_QUEUE and events.is_reached(pairs[-1][0]):
            self._flushes = min(2 * self._flushes, _MOST_FLUSHES)
        events.synchronize()
        return [events.milliseconds(start, end) / 1000 for start, end in pairs]


def _jax_arrays(result: object) -> list[Any]:
    jax = sys.modules.get("jax")
    if jax is None:
        return []
    return [leaf for leaf in jax.tree_util.tree_leaves(result) if isinstance(leaf, jax.Array)]


def _torch_events() -> _Events | None:
    torch: Any = sys.modules.get("torch")
    for kind in ("cuda", "xpu"):  # torch calls ROCm "cuda" too.
        backend: Any = getattr(torch, kind, None)
        if backend and backend.is_initialized():
            break
    else:
        return None
    properties = backend.get_device_properties(backend.current_device())
    return _Events(
        "torch",
        Place(properties.name, str(getattr(properties, "uuid", ""))),
        create=lambda: backend.Event(enable_timing=True),
        is_reached=lambda event: event.query(),
        milliseconds=lambda start, end: start.elapsed_time(end),
        flush=torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=kind).zero_,
        synchronize=backend.synchronize,
    )


def _cupy_events() -> _Events | None:
    cupy = sys.modules.get("cupy")
    if cupy is None or not _has_started(cupy):
        return None
    device = cupy.cuda.Device()
    properties = cupy.cuda.runtime.getDeviceProperties(device.id)
    # CuPy reads the UUID as a C string, so it may be cut short or run on.
    uuid = properties.get("uuid", b"")[:16]
    scratch = cupy.empty(_FLUSH_BYTES // 4, dtype="int32")
    return _Events(
        "cupy",
        Place(properties["name"].decode(), str(UUID(bytes=uuid)) if len(uuid) == 16 else ""),
        create=cupy.cuda.Event,
        is_reached=lambda event: event.done,
        milliseconds=cupy.cuda.get_elapsed_time,
        flush=lambda: scratch.fill(0),
        synchronize=device.synchronize,
    )


def _has_started(cupy: Any) -> bool:
    try:
        return CudaDriver().has_context() or cupy.get_default_memory_pool().total_bytes() > 0
    except cupy.cuda.runtime.CUDARuntimeError:  # No driver, or no device.
        return False
