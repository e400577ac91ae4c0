"""Find the GPUs that a run may use, without starting CUDA or importing a framework."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from pytest_gpushard.gpu.device import Backend, Device, Vendor, without
from pytest_gpushard.gpu.vendors import (
    CUDA,
    HIP,
    MASK,
    ROCR,
    Amd,
    Intel,
    Nvidia,
    last_filter,
    usable_at_once,
)
from pytest_gpushard.model import UNLISTED_GPU
from pytest_gpushard.support.text import whole_number

__all__ = [
    "Device",
    "choosing_variables",
    "declared_devices",
    "devices_in",
    "model_names",
    "usable_at_once",
    "visibility",
    "visible_devices",
]

_BACKENDS: dict[Vendor, Backend] = {"nvidia": Nvidia(), "amd": Amd(), "intel": Intel()}
_VARIABLES: dict[str, Vendor] = {HIP: "amd", ROCR: "amd", CUDA: "nvidia", MASK: "intel"}
_SELECTOR = re.compile(r"[0-9]+(\.[0-9]+)?|(GPU|MIG)-\S+")


def visible_devices(environ: Mapping[str, str]) -> list[Device]:
    """Return the GPUs that ``environ`` leaves visible, in the order that the runtime sees them.

    They all belong to one vendor, the first of NVIDIA, AMD and Intel that has any, so that
    integrated graphics do not count beside the cards. The list is empty if no driver works. Vendor
    tools are looked up on ``environ``'s PATH.
    """
    for backend in _BACKENDS.values():
        if devices := backend.visible_devices(environ):
            return devices
    return []


def devices_in(environ: Mapping[str, str]) -> list[Device]:
    """Return the GPUs that a process with this environment can use."""
    return visible_devices(environ) or declared_devices(environ)


def model_names(devices: Sequence[Device]) -> str:
    """Return the kinds of GPU among ``devices``, as a receipt records them."""
    return ", ".join(dict.fromkeys(device.model or UNLISTED_GPU for device in devices))


def declared_devices(environ: Mapping[str, str]) -> list[Device]:
    """Return the GPUs that a visibility variable names, if no vendor tool can list GPUs."""
    for variable, vendor in _VARIABLES.items():
        if variable in environ and not _can_be_checked(variable, environ):
            value = environ[variable]
            if vendor == "amd":  # Its runtime applies several variables in turn.
                value = environ[last_filter(environ)]
            items = takewhile(_SELECTOR.fullmatch, map(str.strip, value.split(",")))
            return [_declared(vendor, item, position) for position, item in enumerate(items)]
    return []


def _can_be_checked(variable: str, environ: Mapping[str, str]) -> bool:
    """Return whether a vendor whose runtime reads ``variable`` can list any GPU."""
    readers = (backend for backend in _BACKENDS.values() if variable in backend.variables)
    return any(backend.visible_devices(without(environ, _VARIABLES)) for backend in readers)


def _declared(vendor: Vendor, item: str, position: int) -> Device:
    index = whole_number(item)
    return Device(vendor, position if index is None else index, selector=item)


def choosing_variables(devices: Sequence[Device]) -> Sequence[str]:
    """Return the environment variables with which a user can choose among ``devices``."""
    return _BACKENDS[devices[0].vendor].variables if devices else ()


def visibility(devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to ``environ`` so that a child process sees only ``devices``.

    The devices must come from ``visible_devices(environ)``. If there are none, nothing is set.
    """
    return _BACKENDS[devices[0].vendor].visibility(devices, environ) if devices else {}
