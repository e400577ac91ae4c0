"""Note which autotune configs a test runs with, and give it others on request."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_gpushard.receipts.inputs import digest_of

_MAX_KEYS = 50
"""A config is recorded for this many of its tuning keys, the newest."""


class Choice(NamedTuple):
    """Names the config that a kernel ran with."""

    kernel: str
    key: str
    """A digest of the tuning key. It is empty if that is not known."""
    config: str
    others: tuple[str, ...] = ()
    """The configs that the project's pruning would also allow. Only steering finds them out."""
    tuned: bool = False
    """Whether the attempt has tuned the kernel, and so let other configs write to its outputs."""


class Steering:
    """Stands between a test and Triton's autotuner. Its methods take Triton's own objects."""

    def __init__(self) -> None:
        self.is_on = False
        self.launches = 0
        """How many launches have been steered."""
        self._used: dict[tuple[int, int], tuple[Choice, weakref.ref[Any]]] = {}
        self._tuned: set[int] = set()
        self._pins: dict[tuple[str, str], Choice] = {}
        self._turn = 0
        self._steered: dict[tuple[int, Any], tuple[Choice, Any, weakref.ref[Any]]] = {}

    def forget(self) -> None:
        """Begin a new run of a test, in which the autotuner chooses."""
        self._used.clear()
        self._tuned.clear()
        self._steered.clear()
        self.is_on = False

    def steer(self, pins: Iterable[Choice], turn: int) -> None:
        """Use these configs. Other kernels get the one that is ``turn`` places after the winner."""
        self.is_on, self._turn = True, turn
        self._pins = {(each.kernel, key): each for each in pins for key in ("", each.key)}

    def note(self, tuner: Any, *, has_tuned: bool) -> None:
        """Note the config that a tuner has just run with, and keep nothing of the test's alive."""
        if has_tuned:
            self._tuned.add(id(tuner))
        config = getattr(tuner, "best_config", None)
        if config and (id(tuner), id(config)) not in self._used:
            with suppress(Exception):  # No surprise in a subclass may fail its test.
                choice = Choice(name_of(tuner), "", str(config))
                self._used[id(tuner), id(config)] = choice, weakref.ref(tuner)

    def lines(self) -> list[str]:
        """Return a line for each config that a kernel has run with."""
        used = list(self._used.values())
        return list(dict.fromkeys(f"{each.kernel}: {each.config}" for each, _ in used))

    def choices(self) -> tuple[Choice, ...]:
        """Return the configs that kernels have run with, where they had several."""
        if self.is_on:
            steered = self._steered.items()
            return tuple(dict.fromkeys(self._marked(x, of) for (of, _), (x, _, _) in steered))
        choices = []
        for (of, _), (used, reference) in list(self._used.items()):
            choice = self._marked(used, of)
            if (tuner := reference()) is None:
                choices.append(choice)
                continue
            with suppress(Exception):
                keys = [key for key, each in tuner.cache.items() if str(each) == choice.config]
                choices += [choice._replace(key=digest_of(key)) for key in keys[-_MAX_KEYS:]]
        return tuple(choices)

    def _marked(self, choice: Choice, tuner_id: int) -> Choice:
        return choice._replace(tuned=tuner_id in self._tuned)

    def untuned_pin(self, tuner: Any, key: Any) -> Any:
        """Return the config that is pinned for this key, if its attempt did no tuning."""
        pin = self._pins.get((name_of(tuner), digest_of(key)))
        if pin is None or pin.tuned:
            return None
        return next((each for each in tuner.configs if str(each) == pin.config), None)

    def config_for(
        self, tuner: Any, key: Any, winner: Any, allowed: Callable[[], Sequence[Any]]
    ) -> Any:
        """Return the config to launch in the winner's place."""
        self.launches += 1
        known = self._steered.get((id(tuner), key))
        if known is None or known[2]() is not tuner:
            configs = {str(each): each for each in (*allowed(), winner)}
            names, kernel, digest = list(configs), name_of(tuner), digest_of(key)
            pin = self._pins.get((kernel, digest)) or self._pins.get((kernel, ""))
            if pin and pin.config in configs:
                name = pin.config
            else:
                name = names[(names.index(str(winner)) + self._turn) % len(names)]
            choice = Choice(kernel, digest, name, tuple(each for each in names if each != name))
            known = self._steered[id(tuner), key] = choice, configs[name], weakref.ref(tuner)
        return known[1]

    def fall_back(self, tuner: Any, key: Any, winner: Any) -> bool:
        """Return to the winner after a config did not launch. False if the winner did not."""
        choice, config, reference = self._steered[id(tuner), key]
        if config is winner:
            return False
        others = tuple(each for each in (*choice.others, choice.config) if each != str(winner))
        choice = choice._replace(config=str(winner), others=others)
        self._steered[id(tuner), key] = choice, winner, reference
        return True


def name_of(tuner: Any) -> str:
    """Return the module and name of a tuner's kernel."""
    return f"{tuner.base_fn.__module__}.{tuner.base_fn.__qualname__}"
