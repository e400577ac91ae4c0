"""Our uses of the private API by which Python, NumPy and torch seed their generators.

Every public way to seed ends in a few methods of native classes. Replacing those also reaches a
suite that has bound a name early, as with ``from torch import manual_seed``.
"""

import _random
import ctypes
import gc
import random
import secrets
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from numbers import Integral
from typing import Any, Protocol

from pytest_gpushard.support.frames import unseen

Undo = Callable[[], None]

PYTHONS_GENERATOR: random.Random = vars(random)["_inst"]
"""The generator behind the functions of ``random``."""


class Seeder(Protocol):
    """What decides the seeds."""

    def change(self, seed: int, bits: int) -> int:
        """Return what a generator gets in place of a seed that the suite has set."""

    def draw(self, library: str, from_system: Callable[[], int]) -> int:
        """Return the seed for a generator that was given none."""


def generator_of_numpy() -> Any:
    """Return the ``RandomState`` behind the functions of ``numpy.random``."""
    return sys.modules["numpy.random"].mtrand._rand


def without_torch_modes() -> AbstractContextManager[None]:
    """Hide our calls from a ``TorchFunctionMode`` of the suite, which may count or change them."""
    return sys.modules["torch"]._C.DisableTorchFunction()  # type: ignore[no-any-return]


def route_entropy_of_numpy(seeder: Seeder) -> Undo:
    """Have NumPy ask the seeder where it would ask the operating system."""
    module: Any = sys.modules["numpy.random.bit_generator"]
    real = module.randbits
    module.randbits = lambda bits: seeder.draw("numpy.random", partial(real, bits))
    return partial(setattr, module, "randbits", real)


def route_seeds(library: str, seeder: Seeder) -> list[Undo]:
    """Pass each seed of ``random``, ``numpy.random`` or ``torch`` through the seeder."""
    module = sys.modules[library]

    def fresh() -> int:
        return seeder.draw(library, partial(secrets.randbits, 63))

    def python_seed(real: Any, generator: Any, seed: Any = None) -> Any:
        if seed is None:
            return real(generator, fresh())
        return real(generator, seeder.change(seed, 63) if isinstance(seed, int) else seed)

    def legacy_seed(real: Any, generator: Any, seed: Any) -> Any:
        if isinstance(seed, Integral) and 0 <= int(seed) < 2**32:
            seed = seeder.change(int(seed), 32)
        elif isinstance(seed, list | tuple | sys.modules["numpy"].ndarray):
            with suppress(TypeError, ValueError):
                first, second, *rest = seed  # An array of one number is not like a list of one.
                if isinstance(first, Integral) and 0 <= int(first) < 2**32:
                    seed = [seeder.change(int(first), 32), second, *rest]
        return real(generator, seed)

    def generate_state(real: Any, sequence: Any, *args: Any, **kwargs: Any) -> Any:
        words = real(sequence, *args, **kwargs)
        if len(words):
            words[0] = seeder.change(int(words[0]), 32)
        return words

    def torch_seed(real: Any, generator: Any, seed: Any) -> Any:
        return real(generator, seeder.change(seed, 63) if type(seed) is int else seed)

    def torch_unseeded(real: Any, generator: Any) -> Any:
        return generator.manual_seed(fresh()).initial_seed()

    if library == "random":
        return [_wrap(_random.Random, "seed", python_seed)]
    if library == "torch":
        kind = module.Generator
        return [_wrap(kind, "manual_seed", torch_seed), _wrap(kind, "seed", torch_unseeded)]
    return [
        _wrap(module.MT19937, "_legacy_seeding", legacy_seed),
        _wrap(module.SeedSequence, "generate_state", generate_state),
    ]


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Have a method of a native class call ``wrapper``, with the real method first."""
    (attributes,) = gc.get_referents(vars(kind))  # The class refuses setattr.
    real = attributes[name]
    unseen(wrapper)

    @unseen
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(real, *args, **kwargs)

    def put(value: object) -> None:
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

    put(method)
    return partial(put, real)
