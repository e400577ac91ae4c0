"""Match tests between processes by their parameter values, where ids name only positions."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress

from pytest_gpushard.keys import function_of, join_key
from pytest_gpushard.model import FileRecord
from pytest_gpushard.work import Manifest

Fingerprint = tuple[str, ...]
"""Digests of one test's parameter values."""


def stable_values(orders: Sequence[Mapping[str, Fingerprint]]) -> list[dict[str, Fingerprint]]:
    """Drop the random parameters from one function's fingerprints.

    ``orders`` holds the fingerprints by test name, once for each process. A parameter is random if
    the processes saw different values, and not just another order.
    """
    columns = [list(map(sorted, zip(*each.values(), strict=False))) for each in orders]
    is_stable = [all(each == same[0] for each in same) for same in zip(*columns, strict=False)]
    return [{name: tuple(compress(each[name], is_stable)) for name in each} for each in orders]


def values_by_function(file: FileRecord) -> dict[str, dict[str, Fingerprint]]:
    """Return a file's fingerprints by function key, and then by test name."""
    functions: dict[str, dict[str, Fingerprint]] = {}
    for name, digests in file.values.items():
        functions.setdefault(join_key(file.path, function_of(name)), {})[name] = digests
    return functions


def function_with_other_values(first: Manifest, other: Manifest) -> str:
    """Return a function split between shards for which two workers own different values.

    Return ``""`` if there is none.
    """
    theirs = {key: v for file in other.files for key, v in values_by_function(file).items()}
    for file in first.files:
        owned = set(file.owned) if file.values else set()
        for key, values in values_by_function(file).items():
            orders = stable_values([values, theirs.get(key, values)])
            ours, others = (
                Counter(each.get(name) for name in owned & values.keys()) for each in orders
            )
            if ours != others:
                return key
    return ""


def match_items(first: Manifest, other: Manifest) -> list[int]:
    """Return, for each test of ``first``, the place of the same test in ``other``.

    Both must hold the same ids. Tests match by id, unless their values show otherwise.
    """
    places = defaultdict(list)
    for place in reversed(range(len(other.keys))):
        places[other.keys[place]].append(place)
    items = [places[key].pop() for key in first.keys]

    by_function = defaultdict(list)
    for test in first.values:
        by_function[function_of(first.keys[test])].append(test)
    for tests in by_function.values():
        wanted = [first.values[test] for test in tests]
        offered = [other.values.get(items[test], ()) for test in tests]
        if wanted != offered:
            chosen = [items[tests[place]] for place in _match_values(wanted, offered)]
            for test, item in zip(tests, chosen, strict=True):
                items[test] = item
    return items


def _match_values(wanted: Sequence[Fingerprint], offered: Sequence[Fingerprint]) -> list[int]:
    """Return a place in ``offered`` for each of ``wanted``, moving as few as possible."""
    # A value that only one process has, such as a random number, says nothing about the order.
    ours, theirs = (
        {pair for test in each for pair in enumerate(test)} for each in (wanted, offered)
    )
    shared = ours & theirs
    wanted, offered = (
        [tuple(pair[1] if pair in shared else "" for pair in enumerate(test)) for test in each]
        for each in (wanted, offered)
    )
    misplaced = [place for place in range(len(wanted)) if wanted[place] != offered[place]]
    free = defaultdict(list)
    for place in misplaced:
        free[offered[place]].append(place)
    moves = {place: free[wanted[place]].pop() for place in misplaced if free[wanted[place]]}
    unmatched = [place for place in misplaced if place not in moves]
    moves.update(zip(unmatched, (each for rest in free.values() for each in rest), strict=True))
    return [moves.get(place, place) for place in range(len(wanted))]
