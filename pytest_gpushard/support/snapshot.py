"""Note the state of some objects, and put it back in place after a test's extra runs.

Setting a shared fixture up a second time would lose what earlier tests did to it, and may need a
port or GPU memory that the first one holds. So the objects stay, and only their contents change.
"""

import io
import os
import socket
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from operator import is_
from pathlib import Path, PurePath
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

_MAX_OBJECTS = 50_000
MAX_BYTES = 256 << 20
"""Copies of tensors, arrays and files stay within this much host memory."""

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_RESOURCES = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Thread),
    *(socket.socket, io.RawIOBase, io.BufferedReader, io.BufferedWriter, io.TextIOWrapper),
)
_MACHINERY = frozenset(
    {"_pytest", "pluggy", "pytest_gpushard", "xdist", "execnet", "coverage", "hypothesis"}
    | {"asyncio", "logging", "os", "threading", "weakref", "_weakrefset"}
)
"""Objects of these packages belong to the process, not to a test."""
_STREAMS: tuple[type, ...] = (io.BytesIO, io.StringIO, type(iter([])), type(iter(())))
_UNSET = object()


class Snapshot:
    """The state of some objects and of all that they lead to, nearest first, up to the limits.

    ``own`` are the suite's modules. Other modules, their classes and their functions are never
    entered. Files are saved only below ``temp``.
    """

    def __init__(self, own: Iterable[ModuleType], temp: Path | None) -> None:
        self._modules = list(own)
        self._own = {module.__name__ for module in self._modules}
        self._temp = temp
        self._seen: dict[int, object] = {id(sys.modules): sys.modules}
        self._room = MAX_BYTES
        self._undo: list[Callable[[], object]] = []

    def add(self, roots: Iterable[object]) -> None:
        """Save the present state of these objects, except what is saved already."""
        queue = deque(Path(str(each)) if self._is_temporary(each) else each for each in roots)
        while queue and len(self._seen) < _MAX_OBJECTS:
            if id(value := queue.popleft()) not in self._seen:
                self._seen[id(value)] = value
                # An object that cannot be read, such as a sparse tensor, stays as it is.
                with suppress(Exception):
                    queue.extend(each for each in self._save(value) if type(each) not in _ATOMS)

    def restore(self) -> None:
        """Put back what has changed. This can be done several times."""
        for undo in self._undo:
            with suppress(Exception):
                undo()

    def _save(self, value: Any) -> Iterable[object]:
        """Save one object's state, and return the objects that it holds."""
        kind = type(value)
        if issubclass(kind, ModuleType | type):
            return self._save_namespace(value)
        # A factory fixture remembers what it has made, to choose new names and to clean up.
        if kind is FunctionType:
            return []
        if kind is MethodType:
            return [value.__self__] if value.__module__ in self._own else []
        if issubclass(kind, PurePath):
            return self._save_files(Path(value))
        if self._is_machinery(value):
            return []
        return chain(self._save_contents(value), self._save_attributes(value))

    def _is_machinery(self, value: object) -> bool:
        """Return whether an object must keep in step with a thread, a file or the test runner."""
        module = type(value).__module__
        if module in self._own:
            return False
        return module.partition(".")[0] in _MACHINERY or _is_live(value)

    def _save_namespace(self, owner: Any) -> list[object]:
        if (owner.__module__ if isinstance(owner, type) else owner.__name__) not in self._own:
            return []
        saved = _names_in(owner)

        def undo() -> None:
            now = _names_in(owner)
            # A number that only helpers use hands out names, and the old ones stay taken.
            for name, each in now.items():
                if type(each) is int and name in saved and name not in self._used_by_tests:
                    saved[name] = each
            if _has_changed(saved.values(), now.values()):
                for name in now.keys() - saved.keys():
                    delattr(owner, name)
                for name, each in saved.items():
                    if now.get(name, _UNSET) is not each:
                        setattr(owner, name, each)

        self._undo.append(undo)
        return list(saved.values())

    @cached_property
    def _used_by_tests(self) -> set[str]:
        """The globals and attributes that the suite's test functions name."""
        values = [each for module in self._modules for each in vars(module).values()]
        classes = [each for each in values if issubclass(type(each), type)]
        values += (each for kind in classes for each in vars(kind).values())
        tests = (f for f in values if type(f) is FunctionType and f.__name__.startswith("test"))
        return {name for test in tests for name in test.__code__.co_names}

    def _save_attributes(self, value: object) -> Iterator[object]:
        if (attributes := _attributes_of(value)) is not None:
            yield attributes
        for base in type(value).__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if type(slot) is MemberDescriptorType:
                    try:
                        held = slot.__get__(value)
                    except AttributeError:
                        self._undo.append(partial(slot.__delete__, value))
                    else:
                        self._undo.append(partial(slot.__set__, value, held))
                        yield held

    def _save_contents(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            return value if len(value) <= _MAX_OBJECTS else ()
        for base in (OrderedDict, dict, list, set, deque):
            if issubclass(kind, base):
                return self._save_container(value, base)
        if _is_a(kind, "torch", "Tensor"):
            return self._save_tensor(value)
        if _is_a(kind, "numpy", "ndarray") or _is_a(kind, "cupy", "ndarray"):
            if self._takes(value.nbytes):
                self._undo.append(_array_undo(value))
        elif kind is bytearray or _is_a(kind, "array", "array"):
            if self._takes(sys.getsizeof(value)):
                self._undo.append(partial(value.__setitem__, slice(None), value[:]))
        elif _is_a(kind, "sqlite3", "Connection"):
            self._save_database(value)
        elif undo := _position_undo(value):
            self._undo.append(undo)
        return ()

    def _save_container(self, value: Any, base: Any) -> list[object]:
        """Use only the methods of the built-in ``base``, since a subclass's may do anything."""
        is_mapping = issubclass(base, dict)

        def members() -> list[object]:
            return list(chain(*base.items(value)) if is_mapping else base.__iter__(value))

        def undo() -> None:
            if not _has_changed(saved, members()):
                return
            base.clear(value)
            if is_mapping:
                for key, each in zip(saved[::2], saved[1::2], strict=True):
                    base.__setitem__(value, key, each)
            else:
                (set.update if base is set else base.extend)(value, saved)

        if not self._takes(16 * base.__len__(value)):
            return []
        saved = members()
        self._undo.append(undo)
        return saved[:_MAX_OBJECTS]

    def _save_tensor(self, tensor: Any) -> list[object]:
        # The alias keeps the shape and the storage, and autograd does not see writes through it.
        alias = tensor.data
        if self._takes(alias.numel() * alias.element_size()):
            self._undo.append(partial(_restore_tensor, tensor, alias, alias.to("cpu", copy=True)))
        if not tensor.is_leaf:
            return []
        for name in ("requires_grad", "grad"):
            self._undo.append(partial(setattr, tensor, name, getattr(tensor, name)))
        return [tensor.grad]

    def _save_database(self, connection: Any) -> None:
        # Other processes may use a database in a file, and a backup waits for a transaction.
        _, _, file = connection.execute("PRAGMA database_list").fetchone()
        if file or connection.in_transaction:
            return
        copy = sys.modules["sqlite3"].connect(":memory:", check_same_thread=False)
        weakref.finalize(self, copy.close)
        connection.backup(copy)
        self._undo += [connection.rollback, partial(copy.backup, connection)]

    def _save_files(self, top: Path) -> list[object]:
        # A folder that a variable names is a library's, which may remember the files in it.
        if self._is_temporary(top) and not any(str(top) in each for each in os.environ.values()):
            paths = _tree(top)
            files = [path for path in paths if path.is_file() and not path.is_symlink()]
            if self._takes(sum(file.stat().st_size for file in files)):
                contents = {file: file.read_bytes() for file in files}
                self._undo.append(partial(_restore_files, top, paths, contents))
        return []

    def _is_temporary(self, path: object) -> bool:
        if self._temp is None or not issubclass(type(path), str | PurePath):
            return False
        return os.path.normpath(str(path)).startswith(f"{self._temp}{os.sep}")

    def _takes(self, size: int) -> bool:
        """Reserve room for a copy, and return whether there was enough."""
        if size > self._room:
            return False
        self._room -= size
        return True


def _is_a(kind: type, module: str, name: str) -> bool:
    """Return whether a type is a library's class, without importing the library."""
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def _attributes_of(value: object) -> dict[str, object] | None:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes if type(attributes) is dict else None


def _names_in(owner: object) -> dict[str, object]:
    return {name: each for name, each in vars(owner).items() if not name.startswith("__")}


def _is_live(value: object) -> bool:
    """Return whether an object is, or directly holds, a lock, thread, socket or open file."""
    kinds = {type(value), *map(type, (_attributes_of(value) or {}).values())}
    return any(issubclass(kind, _RESOURCES) for kind in kinds - _ATOMS)


def _has_changed(saved: Collection[object], now: Collection[object]) -> bool:
    """Return whether a holder has changed, and can be put back.

    It cannot if it has let go of a live object, which has probably been closed.
    """
    if len(saved) == len(now) and all(map(is_, saved, now)):
        return False
    kept = set(map(id, now))
    return not any(_is_live(each) for each in saved if id(each) not in kept)


def _position_undo(value: Any) -> Callable[[], object] | None:
    """Return what takes a buffer, an iterator or a random generator back to where it is now."""
    kind = type(value)
    if kind in _STREAMS:
        return partial(value.__setstate__, value.__reduce_ex__(2)[2])
    if _is_a(kind, "random", "Random"):
        return partial(value.setstate, value.getstate())
    if _is_a(kind, "torch", "Generator") or _is_a(kind, "numpy.random", "RandomState"):
        return partial(value.set_state, value.get_state())
    if _is_a(kind, "numpy.random", "Generator"):
        bits = value.bit_generator
        # Without a seed it has 128 random bits. It goes on, since that exposes a flaky test.
        entropy = bits.seed_seq.entropy
        if not isinstance(entropy, int) or entropy.bit_length() <= 64:
            return partial(setattr, bits, "state", bits.state)
    return None


def _array_undo(array: Any) -> Callable[[], object]:
    # CuPy's get() copies to the host.
    saved = array.get() if hasattr(array, "get") else array.copy()

    def undo() -> None:
        if array.shape != saved.shape:
            array.shape = saved.shape
        if hasattr(array, "set"):
            array.set(saved)
        else:
            array[...] = saved

    return undo


def _restore_tensor(tensor: Any, alias: Any, saved: Any) -> None:
    # Write only after a change: the memory may be a read-only mapping. Bytes compare NaN too.
    uint8 = sys.modules["torch"].uint8
    now, then = (each.cpu().contiguous().view(-1).view(uint8) for each in (alias, saved))
    if not now.equal(then):
        alias.copy_(saved)
    if tensor.dtype != alias.dtype or tensor.device != alias.device or not tensor.is_set_to(alias):
        tensor.data = alias


def _tree(top: Path) -> list[Path]:
    """Return a path, if it exists, and all below it. A folder comes before its contents."""
    if not os.path.lexists(top):
        return []
    below = top.iterdir() if top.is_dir() and not top.is_symlink() else ()
    return [top, *(path for each in below for path in _tree(each))]


def _restore_files(top: Path, paths: Collection[Path], contents: dict[Path, bytes]) -> None:
    for path in sorted(set(_tree(top)).difference(paths), reverse=True):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink()
    for file, data in contents.items():
        if not file.exists() or file.read_bytes() != data:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
