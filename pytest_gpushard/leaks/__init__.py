"""Find memory that a test keeps each time it runs."""

from pytest_gpushard.leaks.probe import Probe, ProbeOffError

__all__ = ["Probe", "ProbeOffError"]
