"""Which GPUs a run may use, found without starting CUDA or importing a framework."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from pytest_gpushard.gpu.amd import Amd
from pytest_gpushard.gpu.device import Backend, Device, Vendor
from pytest_gpushard.gpu.intel import Intel
from pytest_gpushard.gpu.nvidia import Nvidia

__all__ = ["Device", "declared_devices", "visibility", "visible_devices"]

_BACKENDS: dict[Vendor, Backend] = {"nvidia": Nvidia(), "amd": Amd(), "intel": Intel()}
_VARIABLES: dict[str, Vendor] = {
    "HIP_VISIBLE_DEVICES": "amd",
    "ROCR_VISIBLE_DEVICES": "amd",
    "CUDA_VISIBLE_DEVICES": "nvidia",
    "ZE_AFFINITY_MASK": "intel",
}
_SELECTOR = re.compile(r"[0-9]+(\.[0-9]+)?|(GPU|MIG)-\S+")


def visible_devices(environ: Mapping[str, str]) -> list[Device]:
    """The GPUs that ``environ`` leaves visible, in its order. Empty with no working driver.

    They are all of one vendor, the first of NVIDIA, AMD and Intel that has any, so that
    integrated graphics do not count beside the cards. Tools are looked up on ``environ``'s PATH.
    """
    for backend in _BACKENDS.values():
        if devices := backend.visible_devices(environ):
            return devices
    return []


def declared_devices(environ: Mapping[str, str]) -> list[Device]:
    """The caller's word for it, for a machine where no vendor's tool answers."""
    for variable, vendor in _VARIABLES.items():
        if variable in environ and not _BACKENDS[vendor].visible_devices(_without_lists(environ)):
            items = takewhile(_SELECTOR.fullmatch, map(str.strip, environ[variable].split(",")))
            return [Device(vendor, index, selector=item) for index, item in enumerate(items)]
    return []


def _without_lists(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name not in _VARIABLES}


def visibility(devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to lay over ``environ`` so that a child process sees just ``devices``.

    They must come from ``visible_devices(environ)``. With none, there is nothing to set.
    """
    return _BACKENDS[devices[0].vendor].visibility(devices, environ) if devices else {}
