"""Decide which variant of one cache stands for which of the other."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from pytest_gpushard.kernels.variants import Variant

_Key = Callable[[Variant], Hashable]
Pair = tuple[Variant, Variant]

# Constants such as a block size are in no metadata, so options alone cannot tell variants apart.
_LOOSER_KEYS: tuple[_Key, ...] = (
    lambda each: (each.options, each.outline),
    lambda each: (each.launch, each.program or each.code),
    lambda each: (each.launch, each.outline),
    lambda each: each.options,
)


@dataclass(frozen=True)
class Pairing:
    same: int
    changed: list[Pair]
    removed: list[Variant]
    added: list[Variant]


def pair_up(reference: Iterable[Variant], current: Iterable[Variant]) -> Pairing:
    """Pair by the surest key first. Copies of a variant, as in two phases' caches, count once."""
    old, new = _distinct(reference), _distinct(current)
    old_outputs, new_outputs = set(map(_output, old)), set(map(_output, new))
    same, old, new = _match(old, new, _identity)
    changed, old, new = _match(old, new, lambda each: (each.options, each.program or each.code))
    # An edit that compiles to the same code is no change.
    old = [each for each in old if _output(each) not in new_outputs]
    unmatched = [each for each in new if _output(each) not in old_outputs]
    unchanged, new = len(same) + len(new) - len(unmatched), unmatched
    for key in _LOOSER_KEYS:
        pairs, old, new = _match(old, new, key)
        changed += pairs
    return Pairing(unchanged, sorted(changed, key=lambda pair: _order(pair[1])), old, new)


def _match(
    old: list[Variant], new: list[Variant], key: _Key
) -> tuple[list[Pair], list[Variant], list[Variant]]:
    """The pairs that agree in name and key, and what is left of each side."""
    waiting: dict[Hashable, deque[Variant]] = defaultdict(deque)
    for each in old:
        waiting[each.name, key(each)].append(each)
    pairs, unpaired = [], []
    for each in new:
        if candidates := waiting.get((each.name, key(each))):
            pairs.append((candidates.popleft(), each))
        else:
            unpaired.append(each)
    taken = {before for before, _ in pairs}
    return pairs, [each for each in old if each not in taken], unpaired


def _distinct(variants: Iterable[Variant]) -> list[Variant]:
    return sorted({_identity(each): each for each in variants}.values(), key=_order)


def _output(variant: Variant) -> Hashable:
    return variant.name, variant.metadata, variant.code


def _identity(variant: Variant) -> Hashable:
    return _output(variant), variant.program


def _order(each: Variant) -> tuple[str | bytes, ...]:
    return each.name, each.launch, each.outline, each.code, each.program, each.metadata
