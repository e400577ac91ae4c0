"""Set up the libraries for a try in given conditions, and put them back after it."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pytest_gpushard.compat.seeding import Seeder, route_seeds
from pytest_gpushard.conditions import Conditions, Symptom
from pytest_gpushard.conditions.comparisons import Comparisons
from pytest_gpushard.conditions.dirty_memory import DirtyMemory
from pytest_gpushard.receipts.inputs import digest_of
from pytest_gpushard.support.frames import unseen

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


class Imposer:
    """Imposes all of ``Conditions`` but the generators' states and the autotune configs."""

    def __init__(self, seeder: Seeder, warn: Callable[[str], None]) -> None:
        self.imposed = Conditions()
        """What has really been imposed on this try. Without torch, no memory is filled."""
        self._seeder, self._warn = seeder, warn
        self._libraries: list[str] = []
        self._memory: DirtyMemory | None = None
        self._for_the_run, self._for_the_try = ExitStack(), ExitStack()
        self._wanted = Conditions()
        self._comparisons: Comparisons | None = None
        self.follow("random")

    def follow(self, library: str) -> None:
        """Take charge of a library that has been imported, also for the try under way."""
        try:
            for undo in route_seeds(library, self._seeder):
                self._for_the_run.callback(undo)
            if library != "random":
                self._libraries.append(library)
                self._begin_in(library)
        except Exception as error:  # It may be any release, or a suite's stand-in.
            self._warn(f"this {library} is not as we know it ({error!r}), so it is left as it is.")

    def begin(self, wanted: Conditions, *, measures: bool) -> None:
        """Begin a try. ``measures`` asks for the size of a failed comparison's error."""
        self._wanted, self.imposed = wanted, Conditions(turn=wanted.turn, seed=wanted.seed)
        self._comparisons = Comparisons(self._for_the_try) if measures else None
        for library in tuple(self._libraries):  # To begin in one may import, and follow, another.
            self._begin_in(library)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Surround the test's call. For blocking launches, wait for the GPU after each C function.

        CUDA's own switch works only in a new process, which could not be compared with this one.
        """
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if self._wanted.cure != "blocking" or cuda is None:
            yield
            return

        @unseen
        def wait(frame: object, event: str, argument: object) -> None:
            if event == "c_return" and cuda.is_initialized():
                with suppress(RuntimeError):  # The test will meet a device's error itself.
                    if not cuda.is_current_stream_capturing():
                        cuda.synchronize()

        profiler = sys.getprofile()
        sys.setprofile(wait)
        try:
            yield
        finally:
            sys.setprofile(profiler)
            if cuda.is_initialized():
                self.imposed = self.imposed._replace(cure="blocking")

    def end(self, error: str, seeds: int) -> Symptom:
        """End the try. ``error`` is the message of its failure, and ``seeds`` their digest."""
        self._for_the_try.close()
        excess = self._comparisons.excess() if error and self._comparisons else None
        self._wanted, self._comparisons = Conditions(), None
        digest = digest_of((_ADDRESS.sub("", error), excess)) if error else ""
        is_finite = excess and all(map(math.isfinite, excess))
        return Symptom(seeds, digest, excess if is_finite else None)

    def close(self) -> None:
        """Leave the libraries as they were."""
        self._for_the_try.close()
        self._for_the_run.close()

    def _begin_in(self, library: str) -> None:
        if self._comparisons:
            self._comparisons.follow(library)
        if library != "torch":
            return
        torch, wanted = sys.modules["torch"], self._wanted
        if wanted.fill is not None:
            if self._memory is None:
                self._memory = DirtyMemory(torch)
                self._for_the_run.callback(self._memory.close)
            self._memory.start(wanted.fill)
            self._for_the_try.callback(setattr, self._memory, "byte", None)
            self.imposed = self.imposed._replace(fill=wanted.fill)
        if wanted.cure == "deterministic":
            self._for_the_try.enter_context(_deterministic_algorithms(torch))
            self.imposed = self.imposed._replace(cure="deterministic")


@contextmanager
def _deterministic_algorithms(torch: Any) -> Iterator[None]:
    cudnn, switches = torch.backends.cudnn, torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    usual = cudnn.deterministic, switches.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=True)
    # That mode would also fill new tensors with NaN, and so vary two things at once.
    cudnn.deterministic, switches.fill_uninitialized_memory = True, False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.deterministic, switches.fill_uninitialized_memory = usual
