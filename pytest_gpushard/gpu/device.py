"""Define a GPU and the interface of a vendor's back end, with the helpers that these share."""

import json
import shutil
import subprocess
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from pytest_gpushard.support.text import whole_number

Vendor = Literal["nvidia", "amd", "intel"]

TIMEOUT_SECONDS = 20.0
"""How long a tool may run. It hangs when its driver is stuck."""


@dataclass(frozen=True)
class Device:
    """A card, or a part that counts as one: a MIG instance or a tile. Unknown fields are empty."""

    vendor: Vendor
    index: int
    """The card's number in the vendor's tool. The runtime may count differently."""
    uuid: str = ""
    model: str = ""
    arch: str = ""
    """Such as ``sm90`` or ``gfx942``."""
    memory_bytes: int = 0
    driver: str = ""
    selector: str = ""
    """Its name in the visibility variable. If the user named it there, their text is kept."""
    tiles: tuple[int, ...] = ()
    """Which tiles of an Intel card it consists of."""
    doubt: str = ""
    """A message that says why it could not be matched with a listed card, and how to fix that."""

    @property
    def is_identified(self) -> bool:
        """Return False if only a variable names this GPU. ``index`` may then be another card's."""
        return bool(self.uuid or self.model)

    def describe(self) -> str:
        """Return what tells this GPU from all others, for whoever has to repair it."""
        facts = (self.model, self.uuid, self.driver and f"driver {self.driver}")
        return f"GPU {self.index} ({', '.join(filter(None, facts))})"


class Backend(Protocol):
    """The interface through which one vendor's GPUs are listed and chosen.

    No method changes a device, or raises when a driver or tool is broken.
    """

    @property
    def variables(self) -> Sequence[str]:
        """Return the variables with which a user can choose among this vendor's devices."""

    def visible_devices(self, environ: Mapping[str, str]) -> list[Device]:
        """Return this vendor's GPUs that ``environ`` leaves visible, in the runtime's order."""

    def visibility(self, devices: Sequence[Device], environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables to add to ``environ`` so that only ``devices`` are visible."""


def select(variable: str, find: Callable[[str], Device | None]) -> list[Device]:
    """Return the devices that a visibility variable's value names, looking each up by ``find``.

    As in CUDA and HIP, the first invalid item ends the list.
    """
    devices = []
    for item in map(str.strip, variable.split(",")):
        device = find(item)
        if device is None:
            break
        devices.append(replace(device, selector=item))
    return devices


def by_position(devices: Sequence[Device], item: str) -> Device | None:
    """Return the device at the position that ``item`` gives, or None if there is none."""
    position = whole_number(item)
    return devices[position] if position is not None and position < len(devices) else None


def by_uuid(devices: Iterable[Device], prefix: str) -> Device | None:
    """Return the device whose UUID starts with ``prefix``, or None unless exactly one does."""
    matches = [each for each in devices if each.uuid.lower().startswith(prefix.lower())]
    return matches[0] if len(matches) == 1 else None


def without(environ: Mapping[str, str], names: Container[str]) -> dict[str, str]:
    """Return a copy of ``environ`` that lacks the variables in ``names``."""
    return {name: value for name, value in environ.items() if name not in names}


def selectors(devices: Iterable[Device]) -> str:
    """Return the value for a visibility variable that names ``devices``."""
    return ",".join(device.selector for device in devices)


def ask(environ: Mapping[str, str], tool: str, *arguments: str) -> str:
    """Return what a tool prints, or "" if it is missing, fails or hangs."""
    program = shutil.which(tool, path=environ.get("PATH", ""))
    if program is None:
        return ""
    try:
        answer = subprocess.run(
            [program, *arguments],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
    return answer.stdout.decode(errors="replace")


def ask_json(environ: Mapping[str, str], tool: str, *arguments: str) -> object:
    """Return the JSON that a tool prints, ignoring warnings around it, or None if there is none."""
    lines = ask(environ, tool, *arguments).splitlines()
    for start, line in enumerate(lines[:100]):
        if line.lstrip().startswith(("{", "[")):
            try:
                return json.JSONDecoder().raw_decode("\n".join(lines[start:]).lstrip())[0]
            except (ValueError, RecursionError):
                if not line.startswith("[") or line.strip() == "[":
                    break  # This is broken JSON, rather than a line such as "[WARNING] ...".
    return None


def value_at(data: object, *keys: str) -> object:
    """Return the value under nested keys, or None. Case is ignored: releases of a tool differ."""
    for key in keys:
        if not isinstance(data, dict):
            return None
        data = next((value for name, value in data.items() if name.lower() == key.lower()), None)
    return data


def text_at(data: object, *keys: str) -> str:
    """Return the text under nested keys, or "" for a placeholder such as ``[Not Supported]``."""
    value = value_at(data, *keys)
    text = str(value).strip() if isinstance(value, str | int) else ""
    return "" if text == "N/A" or text.startswith("[") else text


def number_at(data: object, *keys: str) -> int | None:
    """Return the whole number under nested keys, ignoring a unit after it, or None."""
    return whole_number(text_at(data, *keys).partition(" ")[0])
