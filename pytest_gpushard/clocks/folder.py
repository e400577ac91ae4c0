"""Keep leases and lock records in the lock folder, which all jobs on a machine share.

Each GPU has up to four files there. ``.lease`` is locked by the job whose turn it is, and
``.holder`` names that job. ``.json`` is the record of a clock lock, and whoever has locked
``.claim`` may act on it. The kernel frees both file locks when their process dies.

Any user can write a record and root may act on it, so it holds only names and numbers of a checked
shape. It never names a program or a path.
"""

import getpass
import json
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pytest_gpushard.decode import Range, Rule
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu.device import Device, Vendor
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import decode, read_stored

if TYPE_CHECKING:
    from filelock import BaseFileLock


VERSION = 1

_UUID = re.compile(r"[0-9A-Za-z][0-9A-Za-z-]{0,95}|")
_FIX = "Check that GPU's clocks yourself, then delete the file."

_Number = Annotated[int, Range(0, 99_999)]
_Text = Annotated[
    str,
    Rule(lambda text: len(text) <= 500 and text.isprintable(), "up to 500 printable characters"),
]
_Tile = Annotated[
    tuple[_Number, _Number, _Number],
    Rule(lambda tile: tile[1] < tile[2], "a tile, its lowest MHz and a higher MHz"),
]
_Tiles = Annotated[tuple[_Tile, ...], Rule(lambda tiles: len(tiles) <= 64, "up to 64 tiles")]

_DEFAULT_VARIABLE = "GPUSHARD_DEFAULT_LOCK_DIR"
"""Moves the folder for a whole machine. Unlike ``GPUSHARD_LOCK_DIR``, it leaves the plugin off."""

_MAX_BYTES = 1 << 16
_POLL_SECONDS = 0.02
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)

_PATIENCE_SECONDS = 0.2
"""The first wait, in which a job that has just taken the lease can write its ``.holder`` file."""
_RECHECK_SECONDS = 5.0


@dataclass(frozen=True)
class Record:
    """Describes the clock lock on one card, and how to restore the card.

    No field has a default, so a stored record that lacks one is refused.
    """

    vendor: Vendor
    index: _Number
    uuid: Annotated[str, Rule(_UUID.fullmatch, "a GPU's UUID")]
    mhz: _Number
    """The locked clock, or 0 once it is certain that the clock was not changed."""
    enables_persistence: bool
    ranges: _Tiles
    """Each Intel tile, with the lowest and the highest MHz that it was found with."""
    owner: _Text
    token: _Text
    """Tells one lock from a later one on the same card."""
    boot: _Text
    """The id of the boot in which the lock was made. A restart ends every lock."""

    @classmethod
    def of(
        cls, card: Device, *, enables_persistence: bool = False, ranges: _Tiles = ()
    ) -> "Record":
        """Return the record of a card that is not locked yet."""
        return cls(card.vendor, card.index, card.uuid, 0, enables_persistence, ranges, "", "", "")

    @property
    def card(self) -> Device:
        """Return the device that the record is about."""
        return Device(self.vendor, self.index, self.uuid)


def record_name(device: Device) -> str:
    """Return the stem of a device's files, which is the same in every process."""
    identity = device.uuid or str(device.index)
    return f"{device.vendor}-{re.sub(r'[^0-9A-Za-z-]', '_', identity)}"


def this_boot() -> str:
    """Return the id of the machine's current boot, or ``""`` if it is unknown."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def render_record(record: Record) -> str:
    """Return a record as one line of JSON."""
    return json.dumps({"version": VERSION, **asdict(record)}) + "\n"


def parse_record(text: str, source: object) -> Record:
    """Return the record in ``text``, or raise ``GpushardError`` if any field is not valid."""
    record = read_stored(Record, text, source, VERSION, _FIX)
    if record.vendor == "nvidia" and not record.uuid.startswith("GPU-"):
        raise GpushardError(f'{source}: "uuid" names no NVIDIA GPU. {_FIX}')
    return record


def lock_folder(settings: Settings, environ: Mapping[str, str]) -> "LockFolder":
    """Return the folder named by ``lock-dir``, else by ``_DEFAULT_VARIABLE``, else the default."""
    # Not TMPDIR, which CI systems set for each job.
    shared = Path("/tmp" if os.name == "posix" else tempfile.gettempdir()) / "gpushard-locks"
    return LockFolder(
        Path(settings.lock_dir or environ.get(_DEFAULT_VARIABLE) or shared).absolute()
    )


class LockFolder:
    """The folder of leases and clock records. Its methods raise ``GpushardError`` on failure.

    Any user may write there, so links are refused and reads are limited in size.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self) -> None:
        """Create the folder, writable by every user, unless it exists."""
        with self._using(self.path), suppress(FileExistsError):
            self.path.mkdir(parents=True)
            # Not sticky: one user's job must be able to clear up after another's.
            self.path.chmod(0o777)

    def acquire(self, file: str, seconds: float) -> "BaseFileLock | None":
        """Lock a file, or return None after waiting ``seconds``. Negative means no limit."""
        from filelock import FileLock, Timeout

        path = self.path / file
        with self._using(path):
            with suppress(FileNotFoundError):
                _require_plain(path.lstat())
            lock = FileLock(path, mode=0o666, thread_local=False)
            try:
                lock.acquire(timeout=seconds, poll_interval=_POLL_SECONDS)
            except Timeout:
                return None
            return lock

    def read(self, file: str) -> str | None:
        """Return a file's text, or None if the file does not exist."""
        path = self.path / file
        with self._using(path), suppress(FileNotFoundError):
            _require_plain(path.lstat())
            with open(os.open(path, _READ_FLAGS), "rb") as stream:
                _require_plain(os.fstat(stream.fileno()))
                data = stream.read(_MAX_BYTES + 1)
            if len(data) > _MAX_BYTES:
                raise OSError(f"it is larger than {_MAX_BYTES} bytes")
            return decode(data, path, limit=_MAX_BYTES)
        return None

    def write(self, file: str, text: str) -> None:
        """Write a file atomically. A link of that name is replaced, never followed."""
        with self._using(self.path / file):
            descriptor, draft = tempfile.mkstemp(dir=self.path, prefix=".")
            try:
                with open(descriptor, "w", encoding="utf-8") as stream:
                    stream.write(text)
                    if hasattr(os, "fchmod"):
                        os.fchmod(descriptor, 0o644)
                os.replace(draft, self.path / file)
            finally:
                Path(draft).unlink(missing_ok=True)

    def recorded_names(self) -> list[str]:
        """Return the names of the GPUs that have a record, sorted."""
        with self._using(self.path), suppress(FileNotFoundError):
            files = os.listdir(self.path)
            return sorted(each.removesuffix(".json") for each in files if each.endswith(".json"))
        return []

    def read_record(self, name: str) -> Record | None:
        """Return the record of the GPU with this name, or None if it has none."""
        path = self.path / f"{name}.json"
        if (text := self.read(path.name)) is None:
            return None
        record = parse_record(text, path)
        # A claim is named after the file, so it would not guard a record of another GPU.
        if record_name(record.card) != name:
            raise GpushardError(f"{path} is the record of another GPU. Delete the file.")
        return record

    def write_record(self, record: Record) -> None:
        """Write a GPU's record, replacing any earlier one."""
        self.write(f"{record_name(record.card)}.json", render_record(record))

    def remove_record(self, record: Record) -> None:
        """Delete a GPU's record, if it exists."""
        path = self.path / f"{record_name(record.card)}.json"
        with self._using(path):
            path.unlink(missing_ok=True)

    @contextmanager
    def _using(self, path: Path) -> Iterator[None]:
        """Refuse a folder that is a link, and turn file errors into a message about ``path``."""
        try:
            if self.path.is_symlink():
                raise OSError("the folder is a link")
            yield
        except (OSError, NotImplementedError) as error:
            raise GpushardError(
                f"cannot use {path}: {getattr(error, 'strerror', None) or error}. Remove it, or "
                "give all jobs a --gpushard-lock-dir that they can write to."
            ) from None


def _require_plain(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        raise OSError("it is a link, or is not a plain file")


class Leases:
    """The leases that this job holds. A lease is a file lock that reserves one GPU."""

    def __init__(self, folder: LockFolder, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        self._held = ExitStack()

    def take(self, devices: Sequence[Device]) -> None:
        """Take the lease of each device, waiting as long as needed.

        Every job takes them in the same order, so two jobs never wait for each other.
        """
        self._folder.create()
        for name in sorted(set(map(record_name, devices))):
            self._take(name)

    def release(self) -> None:
        """Give up every lease that was taken."""
        self._held.close()

    def _take(self, name: str) -> None:
        seconds, told = _PATIENCE_SECONDS, ""
        while (lock := self._folder.acquire(f"{name}.lease", seconds)) is None:
            if (holder := self._holder_of(name)) != told:
                self._say(f"waiting for {name}, which is held by {holder}")
            seconds, told = _RECHECK_SECONDS, holder
        self._held.callback(lock.release)
        with suppress(GpushardError):  # The lease is valid even if this note is missing.
            self._folder.write(f"{name}.holder", describe_this_job())

    def _holder_of(self, name: str) -> str:
        note = None
        with suppress(GpushardError):
            note = self._folder.read(f"{name}.holder")
        return _printable(note or "another job")


def user_name() -> str:
    """Return the current user's name, or ``#UID`` as sudoers would write it."""
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        return f"#{os.getuid()}"


def describe_this_job() -> str:
    """Return this job's pid, user, folder and the time now, to show to other jobs."""
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    return _printable(f"pid {os.getpid()} of {user_name()}, since {since}, in {os.getcwd()}")


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))[:300]
