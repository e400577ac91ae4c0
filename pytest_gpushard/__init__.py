"""Shard, isolate and verify pytest suites on scarce GPUs.

PYTEST_DONT_REWRITE
"""

import sys

__version__ = "0.2.0"


def skip_assertion_rewriting() -> None:
    """Keep pytest from rewriting our asserts, in every process where it cannot cache the result."""
    # This private name cannot live in compat, which would itself be rewritten.
    for finder in sys.meta_path:
        if marked := getattr(finder, "_must_rewrite", None):
            marked -= {name for name in marked if name.partition(".")[0] == __name__}


skip_assertion_rewriting()
