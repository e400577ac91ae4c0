"""Spare the processes that the tests start some work that has nothing to do with the plugin.

The suite starts thousands of them. A test that asks for the fixture ``no_shortcuts`` gets none.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

VARIABLE = "SHORTCUTS_IN_TESTS"
GC_THRESHOLD = 50_000
"""As it starts, pytest makes many objects, and next to no garbage."""

_METADATA = {}


def install():
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(_skip_last_collections)
    sys.meta_path.insert(0, _Finder())


def _skip_last_collections():
    # A library that is built with nanobind would list its objects as leaks.
    if sys.modules.keys().isdisjoint(["jaxlib", "triton"]):
        gc.freeze()


def quicken_metadata(distribution, replace=setattr):
    """Each pytest run reads the metadata of every package, and some of it many times."""
    replace(distribution, "files", _quick_files(distribution.files))
    for name in ("entry_points", "metadata"):
        replace(distribution, name, _read_once(getattr(distribution, name)))


def _read_once(attribute):
    """Remember a property of the packages of this environment, which no test changes."""

    def read(distribution):
        path = str(getattr(distribution, "_path", ""))
        if not path.startswith(sys.prefix):
            return attribute.fget(distribution)
        if (key := (path, attribute.fget.__name__)) not in _METADATA:
            _METADATA[key] = attribute.fget(distribution)
        return _METADATA[key]

    return property(read)


def _quick_files(files):
    """Replace ``Distribution.files``, which looks for each file on disk, where pytest asks."""

    def names(distribution):
        is_pytest = sys._getframe(1).f_globals.get("__name__") == "_pytest.config"
        if is_pytest and (record := distribution.read_text("RECORD")):
            return [line.partition(",")[0] for line in record.splitlines()]
        return files.fget(distribution)

    return property(names)


class _Metadata(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        quicken_metadata(module.Distribution)


class _Pdb(SourceFileLoader):
    """pytest imports pdb only to replace ``set_trace``. The rest loads when it is first used."""

    def exec_module(self, module):
        def load(name):
            if name.startswith("__"):
                raise AttributeError(name)
            del module.__getattr__
            set_trace = module.set_trace
            SourceFileLoader.exec_module(self, module)
            module.set_trace = set_trace
            return getattr(module, name)

        module.__getattr__ = load
        module.set_trace = lambda: module.Pdb().set_trace(sys._getframe(1))


class _TritonCache(SourceFileLoader):
    """Triton hashes its whole compiler in each process, though no test changes it."""

    def exec_module(self, module):
        super().exec_module(module)
        module.triton_key = lambda: module.__version__


_LOADERS = {"importlib.metadata": _Metadata, "pdb": _Pdb, "triton.runtime.cache": _TritonCache}


class _Finder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in _LOADERS else None
        if spec:
            spec.loader = _LOADERS[name](name, spec.origin)
        return spec
