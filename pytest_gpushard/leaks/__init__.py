"""Find memory that a test keeps each time it runs."""

from pytest_gpushard.leaks.probes import Probe, ProbeOffError

__all__ = ["Probe", "ProbeOffError"]
