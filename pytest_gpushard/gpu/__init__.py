"""Which GPUs a run may use, found without starting CUDA or importing a framework."""

from collections.abc import Mapping, Sequence

from pytest_gpushard.gpu.amd import Amd
from pytest_gpushard.gpu.device import Backend, Device, Vendor
from pytest_gpushard.gpu.intel import Intel
from pytest_gpushard.gpu.nvidia import Nvidia

__all__ = ["Device", "visibility", "visible_devices"]

_BACKENDS: dict[Vendor, Backend] = {"nvidia": Nvidia(), "amd": Amd(), "intel": Intel()}


def visible_devices(environ: Mapping[str, str]) -> list[Device]:
    """The GPUs that ``environ`` leaves visible, in its order. Empty with no working driver.

    They are all of one vendor, the first of NVIDIA, AMD and Intel that has any, so that
    integrated graphics do not count beside the cards. Tools are looked up on ``environ``'s PATH.
    """
    for backend in _BACKENDS.values():
        if devices := backend.visible_devices(environ):
            return devices
    return []


def visibility(devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to lay over ``environ`` so that a child process sees just ``devices``.

    They must come from ``visible_devices(environ)``. With none, there is nothing to set.
    """
    return _BACKENDS[devices[0].vendor].visibility(devices, environ) if devices else {}
