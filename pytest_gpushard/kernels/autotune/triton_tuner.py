"""Follow Triton's ``Autotuner``, and choose its config in its place where the setting allows.

A choice goes into the tuner's own table in memory, where ``run`` then finds it. So subclasses and
hooks run as usual, and Triton's results on disk never get a time that was not measured.
Importing this module imports Triton.
"""

import weakref
from collections import ChainMap, UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any, Protocol

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, driver
from triton.runtime.errors import OutOfResources, PTXASError

from pytest_gpushard.kernels.autotune import How, Tuning, Winners
from pytest_gpushard.kernels.autotune.steering import Steering, name_of
from pytest_gpushard.kernels.autotune.triton_digests import digests_of
from pytest_gpushard.receipts.inputs import digest_of
from pytest_gpushard.support.frames import unseen

_DOES_NOT_LAUNCH = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
"""The errors for which tuning passes over a config. They come before the kernel starts."""

Key = tuple[Any, ...]


class Listener(Protocol):
    """What the hook asks and tells the running test."""

    def strategy(self) -> str:
        """Return the value of ``autotune`` that holds for this test."""

    def compilations(self) -> int:
        """Return how many compilations the test has recorded so far."""

    def chose(self, tuning: Tuning, kernel: Any, since: int) -> None:
        """Hear of a choice, and its kernel. The compilations from ``since`` on were made for it."""


class _SteeredTable(UserDict[Key, Any]):
    """Stands in for a tuner's table during one launch. Winners are stored as usual."""

    def __init__(self, table: Any, choose: Callable[[Key, Any], Any]) -> None:
        self.data, self._choose = table, choose
        self.asked: Key | None = None

    def __getitem__(self, key: Key) -> Any:
        config = self._choose(key, self.data[key])
        self.asked = key
        return config


class TunerHook:
    """Wraps ``Autotuner.run`` until ``stop``. ``gpu`` is the model of the run's GPUs."""

    def __init__(
        self, listener: Listener, steering: Steering, winners: Mapping[str, Winners], gpu: str
    ) -> None:
        self._steering = steering
        self._listener, self._winners, self._gpu = listener, winners, gpu
        self._shortcuts: list[tuple[weakref.ref[Any], Key]] = []
        self._real = Autotuner.run

        @wraps(self._real)
        @unseen
        def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            known = _keys_in(tuner)
            try:
                return self._run(tuner, args, kwargs)
            finally:
                steering.note(tuner, has_tuned=_keys_in(tuner) > known)

        Autotuner.run = run

    def stop(self) -> None:
        """Leave Triton as it was."""
        Autotuner.run = self._real

    @unseen
    def _run(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        strategy = self._listener.strategy()
        while strategy == "full" and self._shortcuts:  # This test must not inherit them.
            earlier, key = self._shortcuts.pop()
            getattr(earlier(), "cache", {}).pop(key, None)
        if not isinstance(getattr(tuner, "cache", None), dict):  # A subclass has its own table.
            return self._real(tuner, *args, **kwargs)
        known, since = len(tuner.cache), self._listener.compilations()
        if strategy != "full" and len(tuner.configs) > 1:
            key = _key_of(tuner, args, kwargs)
            if key not in tuner.cache:
                how: How = "first" if strategy == "first" else "reused"
                tuning = self._tuning(tuner, key, how, args, kwargs)
                for config in self._offers(tuner, tuning, args, kwargs):
                    try:
                        kernel = self._launch(tuner, key, config, args, kwargs)
                    except _DOES_NOT_LAUNCH:
                        del tuner.cache[key]
                    else:
                        self._listener.chose(tuning._replace(config=str(config)), kernel, since)
                        return kernel
        # If no offer launched, real tuning finds a config that does, or raises the usual error.
        kernel = self._steered(tuner, args, kwargs)
        if len(tuner.cache) > known:
            with suppress(Exception):  # No surprise in a subclass may fail its test.
                key, config = list(tuner.cache.items())[-1]
                tuning = self._tuning(tuner, key, "tuned", args, kwargs)
                self._listener.chose(tuning._replace(config=str(config)), kernel, since)
        return kernel

    def _tuning(
        self, tuner: Any, key: Key, how: How, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tuning:
        """Return the record of a choice, as yet without its config."""
        try:
            target = driver.active.get_current_target()
        except Exception:  # Triton's interpreter needs no driver.
            target = None
        source, callees = digests_of(tuner, (*args, *kwargs.values()))
        return Tuning(name_of(tuner), how, "", source, digest_of([key, callees, self._gpu, target]))

    @unseen
    def _offers(
        self, tuner: Any, tuning: Tuning, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[Any]:
        """Yield the configs to try without timing them, among those that the project allows."""
        winner = None
        if tuning.how == "reused":
            winners = self._winners.get(tuning.source)
            if not winners or not (winner := winners.configs.get(tuning.key)):
                return
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        allowed = list(tuner.prune_configs(kwargs))
        if len(allowed) > 1:  # With one, releases differ in whether they tune and zero at all.
            yield from (each for each in allowed if winner in (None, str(each)))

    @unseen
    def _launch(
        self, tuner: Any, key: Key, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Leave the tuner as tuning would have, and let it launch the config."""
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        # Tuning ends by zeroing the arguments of reset_to_zero, which a kernel may count on.
        tuner.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()}, reset_only=True)
        tuner.cache[key] = config
        tuner.bench_time, tuner.configs_timings = 0.0, {config: [0.0] * 3}
        self._shortcuts.append((weakref.ref(tuner), key))
        return self._steered(tuner, args, kwargs)

    @unseen
    def _steered(
        self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, must_tune: bool = False
    ) -> Any:
        """Launch the config that steering asks for.

        Tuning runs every config on the same outputs, so a right one can hide a wrong one. It is
        left out where the attempt that is being repeated did without.
        """
        steering, own = self._steering, tuner.cache
        if not steering.is_on or len(tuner.configs) < 2:  # One config needs no hashable key.
            return self._real(tuner, *args, **kwargs)

        def choose(key: Key, winner: Any) -> Any:
            return steering.config_for(tuner, key, winner, lambda: tuner.prune_configs(kwargs))

        key = _key_of(tuner, args, kwargs)
        pinned = None if must_tune or key in own else steering.untuned_pin(tuner, key)
        table = tuner.cache = _SteeredTable(ChainMap(own, {key: pinned} if pinned else {}), choose)
        try:
            return self._real(tuner, *args, **kwargs)
        except _DOES_NOT_LAUNCH:
            asked = table.asked
            if not pinned and (asked is None or not steering.fall_back(tuner, asked, own[asked])):
                raise
        finally:
            tuner.cache = own
        return self._steered(tuner, args, kwargs, must_tune=True)


def _keys_in(tuner: Any) -> int:
    table = getattr(tuner, "cache", None)
    return len(table) if isinstance(table, dict) else 0


def _key_of(tuner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Key:
    """Return the key under which the tuner looks its config up: key arguments, then dtypes."""
    given = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
    named = {name: value for name, value in given.items() if name in tuner.arg_names}
    dtypes = (str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
    return (*(named[name] for name in tuner.keys if name in named), *dtypes)
