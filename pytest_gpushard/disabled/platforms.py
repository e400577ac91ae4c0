"""The labels that hold on this machine, worked out without importing torch."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_gpushard.disabled.entries import Entry
from pytest_gpushard.gpu.device import Device

_SYSTEMS = {"linux": ("linux",), "darwin": ("mac", "macos"), "win32": ("win", "windows")}
_VENDORS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu"}
_DEVICE_TYPES = {"cuda": "cuda", "rocm": "cuda", "xpu": "xpu", "mac": "mps"}
_DYNAMO = ("dynamo", "dynamo_wrapped")
_SWITCHES = {
    "PYTORCH_TEST_WITH_ROCM": ("rocm",),
    "PYTORCH_TEST_WITH_ASAN": ("asan",),
    "PYTORCH_TEST_WITH_SLOW": ("slow",),
    "PYTORCH_TEST_WITH_DYNAMO": _DYNAMO,
    "PYTORCH_TEST_WITH_AOT_EAGER": _DYNAMO,
    "PYTORCH_TEST_WITH_INDUCTOR": ("inductor", *_DYNAMO),
}
_STANDARD = frozenset({"default"}).union(_VENDORS.values(), *_SYSTEMS.values(), *_SWITCHES.values())
_MODEL = re.compile(r"(?:[abhklmptvw]|gb|gh|mi|rtx|rtxa|rtxpro|gtx|rx|max|flex)\d{1,4}[a-z]{0,3}")
_ARCHITECTURE = re.compile(r"sm\d{2,3}|gfx[0-9a-f]{3,4}|pvc|bmg|dg2")


@dataclass(frozen=True)
class Platform:
    labels: frozenset[str]
    """Those that hold here."""
    device_types: frozenset[str]
    """As PyTorch puts them in test names: ``cpu``, ``cuda`` (on ROCm too), ``xpu``, ``mps``."""
    configs: frozenset[str] = frozenset()
    """Labels that hold in the project's other jobs."""

    @classmethod
    def detect(
        cls,
        devices: Sequence[Device],
        environ: Mapping[str, str],
        config: str,
        extra: Sequence[str],
        configs: Sequence[str] = (),
    ) -> "Platform":
        labels = {each.strip().lower() for each in (config, *extra)}
        labels.update(_SYSTEMS.get(sys.platform, ()))
        for variable, implied in _SWITCHES.items():
            if environ.get(variable) == "1":
                labels.update(implied)
        for device in devices:
            labels.update(_labels_of(device))
        types = {"cpu", *(kind for label, kind in _DEVICE_TYPES.items() if label in labels)}
        return cls(frozenset(labels - {""}), frozenset(types), frozenset(map(str.lower, configs)))

    def holds(self, entry: Entry) -> bool:
        return not entry.platforms or not self.labels.isdisjoint(entry.platforms)

    def unknown_labels(self, entry: Entry) -> list[str]:
        """The entry's labels that seem to hold on no machine at all."""
        return [label for label in entry.platforms if not self._knows(label)]

    def _knows(self, label: str) -> bool:
        if label in _STANDARD or label in self.labels or label in self.configs:
            return True
        return bool(_MODEL.fullmatch(label) or _ARCHITECTURE.fullmatch(label))


def _labels_of(device: Device) -> Iterator[str]:
    yield _VENDORS[device.vendor]
    yield device.arch.lower().partition(":")[0]
    # "RTX 4090" and "Max 1550" are one word each.
    model = re.sub(r"\b(rtx|gtx|rx|max|flex) (?:(pro) )?(?=\d)", r"\1\2", device.model.lower())
    for word in filter(_MODEL.fullmatch, re.findall(r"[a-z0-9]+", model)):
        yield word
        if word.startswith("mi"):
            yield word.rstrip("ax")  # An MI300X is an MI300, but an L40S is no L40.
