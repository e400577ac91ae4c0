"""Keep a queue on a Valkey or Redis server, and hold one run's claims in it."""

import json
import random
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from importlib.resources import files
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.live_queue.choice import Chooser, Layout, Open
from pytest_gpushard.support.secrets import MASK
from pytest_gpushard.work import Phase

T = TypeVar("T")

LEASE_SECONDS = 10.0
"""A member that is silent for this long loses its units. It tries this long to get through."""
_REPLY_SECONDS = 5.0
_PAUSE_SECONDS = 0.5
_FIRST_CONTACT_SECONDS = 2.0
"""A wrong address should be reported soon."""
_FAILOVER = re.compile(r"\b(READONLY|MASTERDOWN|NOREPLICAS|TRYAGAIN|LOADING)\b|read only replica")
"""What a server answers while another takes its place."""
_LIFETIME_SECONDS = 7 * 24 * 3600
_PREFIX = "gpushard:2"
"""It holds the version of the keys' format, so that unlike releases never share a queue."""


class QueueError(GpushardError):
    """The queue cannot be used any more."""


class Request(NamedTuple):
    """What a member tells the server, and asks of it."""

    finished: Sequence[int] = ()
    log: str = ""
    holds: bool = False
    """Whether the member believes that it has other leases than the finished ones."""
    start: int = 0
    stop: int = 0
    """The units that it claims."""
    looks: bool = False
    """Whether it wants the open ranges."""
    leaves: bool = False


class Reply(NamedTuple):
    """The server's answer. Times are in seconds on the server's clock."""

    now: float
    oldest_beat: float
    """When the most silent holder of a lease last called, or ``now`` if there is none."""
    is_revoked: bool
    is_granted: bool
    ranges: list[Open]


class Server:
    """A connection that has answered once. ``url`` may hold a password, which no error shows."""

    def __init__(self, url: str) -> None:
        try:
            import valkey
        except ImportError:
            raise QueueError(
                "a queue needs the valkey client. Run: pip install 'pytest-gpushard[queue]'"
            ) from None
        scheme, _, rest = url.partition("://")
        login, _, place = rest.rpartition("@")
        self.address = re.split("[/?]", place)[0]
        self._password = unquote(login.partition(":")[2])
        self._errors = valkey.exceptions
        self._patience = _FIRST_CONTACT_SECONDS
        options: dict[str, Any] = {"socket_timeout": _REPLY_SECONDS}
        if scheme in ("rediss", "valkeys"):
            options["ssl_check_hostname"] = True  # The client would accept any host's certificate.
        self._client: Any = self.call(lambda: valkey.Valkey.from_url(url, **options))
        self.call(self._client.ping)
        self._patience = LEASE_SECONDS

    def call(self, action: Callable[[], T]) -> T:
        """Return the action's result. After a fault that may pass, try again for a while."""
        errors, deadline = self._errors, time.monotonic() + self._patience
        while True:
            try:
                return action()
            # The client passes the URL's query on as arguments, which may not fit.
            except (errors.ValkeyError, OSError, TypeError, ValueError) as error:
                is_failover = _FAILOVER.search(str(error)) or isinstance(
                    error, errors.ReadOnlyError | errors.ClusterDownError | errors.TryAgainError
                )
                is_away = isinstance(error, errors.ConnectionError | errors.TimeoutError)
                is_refused = isinstance(error, errors.AuthenticationError)
                if is_refused or not (is_failover or is_away) or time.monotonic() >= deadline:
                    cause = str(error).rstrip(". ")
                    raise QueueError(
                        f"cannot use the queue at {self.address}: "
                        f"{cause.replace(self._password, MASK) if self._password else cause}. "
                        "Check the server, and the URL in --gpushard-queue."
                    ) from None
            if is_failover:  # Only a new connection reaches the new primary.
                self._client.connection_pool.disconnect(inuse_connections=False)
            time.sleep(_PAUSE_SECONDS)

    def enlist(self, name: str, entry: str, needed_by: str = "") -> list[str]:
        """Add an entry to a list on the server. Return the distinct entries, oldest first.

        ``needed_by`` is the key of a queue that counts as lost if the server drops the list.
        """
        key = f"{_PREFIX}:{name}"

        def push() -> Any:
            steps = self._client.pipeline().rpush(key, entry).expire(key, _LIFETIME_SECONDS)
            if needed_by:
                # The queue has just been opened or found, so this key is there and will expire.
                steps.hset(needed_by, f"needs {key}", 1)
            return steps.lrange(key, 0, -1).execute()[-1]

        return [each.decode(errors="replace") for each in dict.fromkeys(self.call(push))]

    def open(self, name: str, lay_out: Callable[[], Layout]) -> "Queue":
        """Return the queue with this name. If there is none, make it from ``lay_out()``."""
        keys = [f"{_PREFIX}:{name}:{each}" for each in ("queue", "open", "leases", "beats")]
        script = self.script("open.lua")
        identity, packed = self.call(lambda: script(keys, []))
        if identity is None:
            layout = lay_out()
            stops = json.dumps([share.stop for share in layout.shares])
            arguments = [uuid.uuid4().hex[:16], layout.pack(), _LIFETIME_SECONDS, stops]
            identity, packed = self.call(lambda: script(keys, arguments))
        try:
            return Queue(self, keys, identity.decode(), Layout.unpack(packed or b""))
        except ValueError:
            raise QueueError(
                f"the queue at {self.address} is damaged. Delete its key {keys[0]}."
            ) from None

    def read(self, keys: Sequence[str]) -> list[str]:
        """Return the texts under these keys, which are empty where there is none."""
        found = self.call(lambda: self._client.mget(keys)) if keys else []
        return [(each or b"").decode(errors="replace") for each in found]

    def script(self, name: str) -> Callable[[Sequence[str], Sequence[object]], Any]:
        """Return a function that runs one of our Lua scripts with keys and arguments."""
        source = files("pytest_gpushard.live_queue").joinpath(name).read_text(encoding="utf-8")
        script: Callable[..., Any] = self._client.register_script(source)
        return script

    def close(self) -> None:
        """Disconnect."""
        self._client.close()


class Queue:
    """One queue. If the server loses it, a new one of the same name has another ``id``."""

    def __init__(self, server: Server, keys: Sequence[str], identity: str, layout: Layout) -> None:
        self.id, self.layout = identity, layout
        self._server, self._keys = server, keys
        self._sync = server.script("sync.lua")

    def sign_in(self, shard: int, member: str) -> dict[str, list[int]]:
        """Add a member. Return the units that each earlier member of its shard has finished."""
        members = self._server.enlist(f"{self.id}:{shard}", member, needed_by=self._keys[0])
        earlier = [each for each in members if each != member]
        logs = self._server.read(list(map(self._log, earlier)))
        return {
            name: [int(word) for word in log.split() if word.isdecimal()]
            for name, log in zip(earlier, logs, strict=True)
        }

    def sync(self, member: str, request: Request) -> Reply:
        """Send a member's request, which is also its heartbeat."""
        known = {"queue": self.id, "member": member, "lease": LEASE_SECONDS * 1000}
        keys, text = [*self._keys, self._log(member)], json.dumps(request._asdict() | known)
        if (reply := self._server.call(lambda: self._sync(keys, [text]))) is None:
            raise QueueError(
                f"the server at {self._server.address} has lost the queue or a part of it, as "
                "after a restart or when it is short of memory. Run the shards again."
            )
        now, oldest_beat, is_revoked, is_granted, pairs = reply
        numbers = map(int, pairs.split())
        ranges = [Open(start, abs(stop), stop < 0) for start, stop in zip(numbers, numbers)]  # noqa: B905
        return Reply(now / 1000, oldest_beat / 1000, bool(is_revoked), bool(is_granted), ranges)

    def _log(self, member: str) -> str:
        return f"{_PREFIX}:{self.id}:log:{member}"


_BEAT_SECONDS = 0.5
_OVERDUE_SECONDS = 2.0
_RANDOM = random.SystemRandom()  # A plugin may give every shard the same seed.


class Member:
    """One run's place in a queue. After an ``error`` it claims nothing, and raises nothing."""

    def __init__(self, queue: Queue, name: str, chooser: Chooser) -> None:
        self.error = ""
        self._queue, self._name, self._chooser = queue, name, chooser
        self._held: set[int] = set()
        self._revoked: set[int] = set()
        self._news: SimpleQueue[int] = SimpleQueue()
        self._reply: Reply | None = None
        self._idle_since = 0.0
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._has_left = False
        threading.Thread(target=self._beat, name="gpushard-queue", daemon=True).start()

    def claim(self, phase: Phase | None) -> list[int]:
        """Lease the next units of a phase, or of any phase. The list is empty if none is due."""
        reply, skip = self._sync(Request(looks=True)), 0
        while reply and (units := self._chooser.choose(reply.ranges, phase, skip=skip)):
            reply = self._sync(Request(start=units.start, stop=units.stop, looks=True))
            # All who lose a race for a range would otherwise race again for its rest.
            skip = _RANDOM.randrange(1 << 16)
            if reply and reply.is_granted:
                # Our caller still has the revoked units that it has not heard of.
                new = [unit for unit in units if unit not in self._revoked]
                self._revoked.difference_update(units)
                if new:
                    return new
        if reply and (phase or not self._idle_since):
            self._idle_since = reply.now
        self._reply = reply
        return []

    def pop_revoked(self) -> list[int]:
        """Return the units whose lease has expired since the last call. Others may run them."""
        return [self._revoked.pop() for _ in range(len(self._revoked))]

    def may_get_more(self) -> bool:
        """Return whether the last empty claim found a holder of leases that may be dead.

        Each must have called since we ran out of work. A living one does so within a beat.
        """
        if not (reply := self._reply):
            return False
        return reply.oldest_beat < max(self._idle_since, reply.now - _OVERDUE_SECONDS)

    def finish(self, unit: int) -> None:
        """Give up the lease on a unit whose tests all have a verdict. This does not wait."""
        self._news.put(unit)
        self._wake.set()

    def leave(self) -> None:
        """Return the unfinished units at once, so that nobody waits for their leases to expire."""
        self._sync(Request(leaves=True))

    def _beat(self) -> None:
        while self._sync(Request()):
            self._wake.wait(_BEAT_SECONDS)
            self._wake.clear()

    def _sync(self, request: Request) -> Reply | None:
        """Send a request together with the news. Return None once the queue is out of use."""
        with self._lock:
            if self.error or self._has_left:
                return None
            self._has_left = request.leaves
            finished = [self._news.get() for _ in range(self._news.qsize())]
            self._held.difference_update(finished)
            log = "".join(f"{unit} " for unit in finished)
            request = request._replace(finished=finished, log=log, holds=bool(self._held))
            try:
                reply = self._queue.sync(self._name, request)
            except QueueError as error:
                self.error = str(error)
                return None
            if reply.is_revoked:
                self._revoked |= self._held
                self._held.clear()
            if reply.is_granted:
                self._held.update(range(request.start, request.stop))
            return reply
