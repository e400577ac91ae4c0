"""Claim units for one run of a shard, and keep their leases alive from a thread."""

import random
import threading
from queue import SimpleQueue

from pytest_gpushard.live_queue.choice import Chooser
from pytest_gpushard.live_queue.server import Queue, QueueError, Reply, Request
from pytest_gpushard.model import Phase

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
