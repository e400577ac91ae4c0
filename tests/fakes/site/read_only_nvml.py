"""Let pynvml call only the getters of any library but our stand-in."""

import importlib.machinery
import sys

READERS = (
    *("nvmlInit", "nvmlShutdown", "nvmlErrorString"),
    *("nvmlSystemGet", "nvmlDeviceGet", "nvmlDeviceIs"),
)


def install():
    sys.meta_path.insert(0, _Finder())
    if "pynvml" in sys.modules:
        _restrict(sys.modules["pynvml"])


def _restrict(pynvml):
    look_up = pynvml._nvmlGetFunctionPointer  # Every call into the library goes through it.

    def look_up_reader(name):
        if not name.startswith(READERS) and not hasattr(pynvml.nvmlLib, "isStandIn"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return look_up(name)

    pynvml._nvmlGetFunctionPointer = look_up_reader


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _restrict(module)


class _Finder:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "pynvml" else None
        if spec:
            spec.loader = _Loader(name, spec.origin)
        return spec
