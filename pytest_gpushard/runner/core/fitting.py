"""Find the tests that are too large to share a GPU with all of its workers.

An allocator keeps what its tests have freed, so a worker holds as much as the largest test that it
has run. Any worker may come to run any test of its round. So a round with *n* workers on a GPU is
safe if its *n* largest units fit there together, and then nothing need be checked as it runs.
"""

from collections.abc import Sequence
from itertools import accumulate

from pytest_gpushard.runner.core.balance import Machine, allocate
from pytest_gpushard.work import GpuMemory, Needs, Unit

_ROUND_SECONDS = 5.0
"""About what it costs to start the workers of another round."""


def needs_of_large_tests(
    units: Sequence[Unit], keys: Sequence[str], known: GpuMemory, machine: Machine
) -> dict[int, Needs]:
    """Return the needs of the tests that must wait for a round with fewer workers."""
    launches = allocate(Needs(), machine)
    # Where a worker has several GPUs, only the suite knows which workers share one.
    if not machine.memory or any(len(launch.devices) != 1 for launch in launches):
        return {}
    sharers = max(launch.sharers for launch in launches)
    peak_of = {unit: max(known.peaks.get(keys[test], 0) for test in unit.tests) for unit in units}
    largest_first = sorted(units, key=peak_of.__getitem__, reverse=True)
    sizes = [peak_of[unit] + known.context for unit in largest_first]
    sizes += [known.context] * sharers  # A worker that has run out of tests keeps its context.

    by_room: dict[int, list[Unit]] = {}
    for place, unit in enumerate(largest_first):
        beside = sizes[place : place + sharers]
        if machine.caps_memory:  # Every share must be as large as the largest.
            beside = [sizes[place]] * sharers
        room = max(sum(total <= machine.memory for total in accumulate(beside)), 1)
        if room == sharers or not peak_of[unit]:
            break
        by_room.setdefault(room, []).append(unit)
    return {
        test: Needs(sharers=room)
        for room, own in _fewer_rounds(by_room, len({launch.devices for launch in launches}))
        for unit in own
        for test in unit.tests
    }


def _fewer_rounds(by_room: dict[int, list[Unit]], gpus: int) -> list[tuple[int, list[Unit]]]:
    """Put units into the round of larger ones, where a round of their own would not pay."""
    rounds: list[tuple[int, list[Unit]]] = []
    for room, own in sorted(by_room.items()):
        seconds = [unit.seconds for unit in own]
        apart = _ROUND_SECONDS + max(sum(seconds) / (room * gpus), *seconds)
        if rounds and sum(seconds) / (rounds[-1][0] * gpus) <= apart:
            rounds[-1][1].extend(own)
        else:
            rounds.append((room, own))
    return rounds
