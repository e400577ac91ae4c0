"""The real Triton autotuner, around a kernel that runs in Python. Copy it into a suite.

Nothing is compiled. Of the block sizes, 1 never launches, 2 is the first that does, and 4 wins.
"""

import triton
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources


class Total:
    """Stands in for a tensor. It holds rubbish until the autotuner zeroes it."""

    value, block, is_timed = 99, 0, False

    def zero_(self):
        self.value = 0


@triton.jit
def add(total, size, block):
    pass


class Launcher:
    fn = add

    def run(self, total, size, block, **options):
        if block == 1 or size > 100:
            raise OutOfResources(size, 100, "shared memory")
        total.value, total.block = total.value + size, block


def _seconds(call, quantiles):
    call()
    total = _tuned.nargs["total"]
    total.is_timed = True
    return [1 / total.block] * 3


_configs = [triton.Config({"block": block}) for block in (1, 2, 4)]
_tuned = Autotuner(
    Launcher(), add.arg_names, _configs, ["size"], ["total"], None, do_bench=_seconds
)


def launch(size):
    """Return the total, which the first launch with this size sets to that."""
    total = Total()
    _tuned.run(total, size)
    return total
