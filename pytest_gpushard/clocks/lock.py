"""Lock GPUs at one clock, restore them afterwards, and undo the locks that dead runs left."""

import os
import signal
import threading
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from pytest_gpushard.clocks.folder import (
    LockFolder,
    Record,
    describe_this_job,
    lock_folder,
    record_name,
    this_boot,
)
from pytest_gpushard.clocks.vendors import (
    SETTERS,
    ClockError,
    Declined,
    Survey,
    label,
    missing_permission,
)
from pytest_gpushard.clocks.watchdog import Watchdog
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.gpu import Device
from pytest_gpushard.gpu.device import without
from pytest_gpushard.gpu.vendors import CUDA, HIP, MASK, ROCR, Amd, Intel
from pytest_gpushard.settings import Settings

_CLAIM_SECONDS = 30.0
"""How long to wait for a dead run's watchdog to finish."""
_AUTO_SHARE = 2 / 3
"""The share of the top clock that ``auto`` aims at. Power and heat limits apply despite a lock."""

_GLANCE_SECONDS = 0.2
"""How long to wait for a claim. A process that only reads the record holds it for less."""

State = Literal["held", "left", "restored", "expired", "failed", "unreadable"]


class ClockLock:
    """A lock on the clocks of several GPUs.

    The caller must hold the GPUs' leases, and must call ``release`` even if ``acquire`` raises,
    since some GPUs may be locked by then.
    """

    def __init__(self, folder: LockFolder, environ: Mapping[str, str], warn: Warn) -> None:
        self._folder, self._environ, self._warn = folder, dict(environ), warn
        self._touched: list[Record] = []
        self._held = ExitStack()

    def acquire(self, devices: Sequence[Device], wanted: int | str) -> int:
        """Lock every device at the clock nearest to ``wanted``, and return that clock in MHz.

        Raise ``GpushardError``, with the cause and the fix, if any device cannot be locked.
        """
        cards = _cards_of(devices)
        watchdog = Watchdog(self._folder, self._environ)
        self._held.callback(watchdog.dismiss)
        for card in cards:
            self._claim(card)
        surveys = [_survey(card, self._environ) for card in cards]
        mhz = choose_clock(wanted, [survey.steps for survey in surveys])
        owner, token, boot = describe_this_job(), uuid.uuid4().hex, this_boot()
        planned = [
            replace(survey.found, mhz=mhz, owner=owner, token=token, boot=boot)
            for survey in surveys
        ]
        watchdog.watch(planned)
        for record in planned:
            self._lock(record)
        watchdog.locking_is_done()
        return mhz

    def release(self) -> list[str]:
        """Restore the GPUs. Return a message for each that fails, and keep its record."""
        problems = []
        while self._touched:
            record = self._touched.pop()
            try:
                SETTERS[record.vendor](self._environ).restore(record)
                self._folder.remove_record(record)
            except GpushardError as error:
                problems.append(
                    f"cannot restore {label(record)}: {error} Then run `gpushard clocks reset`."
                )
        self._held.close()
        return problems

    def _claim(self, card: Device) -> None:
        name = record_name(card)
        if (claim := self._folder.acquire(f"{name}.claim", _CLAIM_SECONDS)) is None:
            raise ClockError(f"another run holds {label(card)}. See `gpushard clocks status`.")
        self._held.callback(claim.release)
        # The job that we waited for may have died. Undo its lock first, or the survey would take
        # it for the card's normal state.
        if finding := _restore_claimed(self._folder, name, self._environ):
            if finding.state == "failed":
                raise ClockError(str(finding))
            self._warn(str(finding))

    def _lock(self, record: Record) -> None:
        self._folder.write_record(record)
        self._touched.append(record)
        with _naming(record.card):
            try:
                SETTERS[record.vendor](self._environ).lock(record, self._warn)
            except Declined:
                # Any lock that this card has is someone else's, and a reset would undo it.
                self._touched[-1] = replace(record, mhz=0)
                self._folder.write_record(self._touched[-1])
                raise


def can_lock(devices: Sequence[Device], environ: Mapping[str, str]) -> str:
    """Return why the clocks could not be locked, or "" if no obstacle is found. Change nothing."""
    try:
        cards = _cards_of(devices)
        for card in cards:
            _survey(card, environ)
        return missing_permission(environ, SETTERS[cards[0].vendor](environ).tool)
    except ClockError as error:
        return str(error)


def choose_clock(wanted: int | str, steps_of_cards: Sequence[Collection[int]]) -> int:
    """Return the clock nearest to ``wanted`` that all cards support. A tie goes to the lower.

    A card that lists no clocks is assumed to accept any.
    """
    known = [set(steps) for steps in steps_of_cards if steps]
    if not known:
        if isinstance(wanted, int):
            return wanted
        raise ClockError("the driver lists no clocks for auto to choose from. Give one in MHz.")
    common = set.intersection(*known)
    if not common:
        raise ClockError("the GPUs have no clock in common. Make only one model visible.")
    target = wanted if isinstance(wanted, int) else _AUTO_SHARE * max(common)
    return min(common, key=lambda step: (abs(step - target), step))


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold back SIGINT and SIGTERM until the block ends, then raise the first that arrived."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        # A handler that Python did not install could not be put back.
        if is_main_thread and signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@dataclass(frozen=True)
class Finding:
    """A record in the lock folder, and what has become of it."""

    name: str
    state: State
    record: Record | None = None
    problem: str = ""

    def __str__(self) -> str:
        if self.record is None:
            return self.problem
        gpu, owner = label(self.record), self.record.owner
        at = f"at {self.record.mhz} MHz"
        if not self.record.mhz:  # The clock was refused, after persistence mode was turned on.
            at = "in persistence mode"
        return {
            "held": f"{gpu} is held {at} by a run that is still going ({owner}).",
            "left": f"{gpu} was left {at} by a dead run ({owner}). Run `gpushard clocks reset`.",
            "restored": f"restored {gpu}, which a dead run had left {at} ({owner}).",
            "expired": f"{gpu} has a record from before the machine restarted, and no lock.",
            "failed": f"cannot restore {gpu}, which a dead run left {at}: {self.problem}",
        }[self.state]


def find_records(folder: LockFolder) -> list[Finding]:
    """Return the state of each record in the folder. Change no GPU and no record."""
    return _visit(folder, None)


def leftover_records(settings: Settings) -> list[Finding]:
    """Return the records that a dead run left or that cannot be read. Change nothing."""
    findings = find_records(lock_folder(settings, os.environ))
    return [each for each in findings if each.state in ("left", "unreadable")]


def restore_leftovers(folder: LockFolder, environ: Mapping[str, str]) -> list[Finding]:
    """Restore each recorded GPU whose run is dead, and return the state of every record."""
    return _visit(folder, environ)


def _cards_of(devices: Sequence[Device]) -> list[Device]:
    """Return one device for each card, holding those of its tiles that are among ``devices``."""
    if not devices:
        raise ClockError("no GPU can be seen. Check the driver and the visibility variables.")
    if os.name != "posix":
        raise ClockError("this system has no way to lock clocks. Use Linux.")
    by_identity: dict[tuple[int, str], Device] = {}
    for device in devices:
        if not device.is_identified:  # Its index could be that of a card that is hidden from us.
            raise ClockError(
                device.doubt or f"no tool lists GPU {device.selector}. Check the driver and PATH."
            )
        card = by_identity.get((device.index, device.uuid), device)
        tiles = tuple(sorted({*card.tiles, *device.tiles}))
        by_identity[device.index, device.uuid] = replace(card, tiles=tiles)
    cards = list(by_identity.values())
    if len(set(map(record_name, cards))) < len(cards):
        raise ClockError("two GPUs have the same UUID. Make only one of them visible.")
    return cards


def _survey(card: Device, environ: Mapping[str, str]) -> Survey:
    with _naming(card):
        return SETTERS[card.vendor](environ).survey(card)


@contextmanager
def _naming(card: Device) -> Iterator[None]:
    """Put the card's name before the message of any ``ClockError`` from the block."""
    try:
        yield
    except ClockError as error:
        raise ClockError(f"{label(card)}: {error}") from None


def _restore_claimed(folder: LockFolder, name: str, environ: Mapping[str, str]) -> Finding | None:
    """Restore the named GPU and delete its record. Return None if it has no record.

    The caller must hold the GPU's claim, which proves that the run that wrote the record is dead.
    """
    if (record := folder.read_record(name)) is None:
        return None
    try:
        if not _has_expired(record):
            SETTERS[record.vendor](environ).restore(_as_numbered_here(record, environ))
        folder.remove_record(record)
    except GpushardError as error:
        return Finding(name, "failed", record, str(error))
    return Finding(name, "expired" if _has_expired(record) else "restored", record)


def _visit(folder: LockFolder, environ: Mapping[str, str] | None) -> list[Finding]:
    """Return the state of each record. If ``environ`` is given, also restore what was left."""
    findings = []
    for name in folder.recorded_names():
        try:
            findings.append(_visit_one(folder, name, environ))
        except GpushardError as error:
            findings.append(Finding(name, "unreadable", problem=str(error)))
    return list(filter(None, findings))


def _visit_one(folder: LockFolder, name: str, environ: Mapping[str, str] | None) -> Finding | None:
    if (record := folder.read_record(name)) is None:
        return None
    if (claim := folder.acquire(f"{name}.claim", _GLANCE_SECONDS)) is None:
        return Finding(name, "held", record)
    try:
        if environ is not None:
            return _restore_claimed(folder, name, environ)
        if (record := folder.read_record(name)) is None:  # Its run ended while we waited.
            return None
        return Finding(name, "expired" if _has_expired(record) else "left", record)
    finally:
        claim.release()


def _has_expired(record: Record) -> bool:
    """Return whether the machine has restarted since the record was written."""
    return bool(record.boot) and this_boot() not in ("", record.boot)


def _as_numbered_here(record: Record, environ: Mapping[str, str]) -> Record:
    """Return the record with the index that its card has in this process.

    The AMD and Intel tools take an index, and containers may number the same card differently.
    """
    if record.vendor == "nvidia":
        return record
    unmasked = without(environ, (ROCR, HIP, CUDA, MASK))
    cards = (Amd() if record.vendor == "amd" else Intel()).visible_devices(unmasked)
    indices = {card.index for card in cards if card.uuid == record.uuid}
    if record.index in indices:
        return record
    if record.uuid and len(indices) == 1:
        return replace(record, index=indices.pop())
    raise ClockError("it cannot be seen from here. Run `gpushard clocks reset` where it can.")
