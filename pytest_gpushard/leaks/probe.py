"""The seam between the leak check and whatever counts memory."""

from collections.abc import Mapping
from typing import Protocol


class Probe(Protocol):
    """One counter of memory in use. It never imports a framework or starts a device.

    A probe may also have ``release()``, which gives back what its library caches. That is called
    only while a leak is being confirmed, so it may be slow.
    """

    name: str
    threshold: int
    """The least growth in bytes that counts. The ``leak-threshold`` setting overrides it."""

    def read(self) -> Mapping[str, int]:
        """Bytes in use by device. Called twice for each test, so it must be cheap."""
        ...


class ProbeOffError(Exception):
    """Raised by ``read`` with the reason why the probe cannot work here. It is not asked again."""
