"""A look-alike of torch's allocator. Copy it into a suite as torch.py."""

import os
from types import SimpleNamespace

USED, HELD = {"current": 0, "peak": 0, "allocated": 0}, {"current": 0}


def use(gib):
    """Allocate this much and free it. Like the real allocator, this one then keeps the memory."""
    USED["peak"] = HELD["current"] = max(USED["peak"], gib << 30)
    USED["allocated"] += gib << 30
    os.environ["FAKE_NVML_OWN_BYTES"] = str(HELD["current"] + (640 << 20))


cuda = SimpleNamespace(
    is_initialized=lambda: bool(HELD["current"]),
    device_count=lambda: 1,
    memory_stats_as_nested_dict=lambda index: {
        "allocated_bytes": {"all": USED},
        "reserved_bytes": {"all": HELD},
    },
)
