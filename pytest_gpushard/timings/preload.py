"""Choose the modules to preload, from the libraries that a run's workers used."""

from collections.abc import Sequence

from pytest_gpushard.model import WorkerRecord


def modules_to_preload(old: tuple[str, ...], workers: Sequence[WorkerRecord]) -> tuple[str, ...]:
    """Return the libraries that suited the workers, or ``old`` if that says the same."""
    used = {name for worker in workers for name in worker.libraries}
    if not workers or used == set(old):
        return old
    return tuple(sorted(used))
