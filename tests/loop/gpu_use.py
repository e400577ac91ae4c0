"""Judge what the tests did on the fake GPU: the memory that they took, and the configs they got."""

import json

GPU_GIB = 80
FIRST_BLOCK, BEST_BLOCK = 2, 4
"""See ``tests/fakes/tuned_kernel.py``."""


def judge_memory(scenario, log, receipts):
    """Each pass has its peak on record, and workers whose peaks were known fit side by side."""
    sizes = {each.name: each.gib for each in scenario.functions}
    for receipt in receipts:
        # The last line may be cut off.
        for record in map(json.loads, receipt.read_text().split("\n")[:-1]):
            if record["type"] == "attempt" and record["outcome"] == "passed":
                name = record["key"].partition("[")[0].rpartition("::")[2].removesuffix("@g")
                peaks = record.get("gpu_peaks", [])
                mib = max((each["mib"] for each in peaks), default=0)
                if mib != sizes[name] << 10:
                    yield f"{record['key']} took {sizes[name]} GiB, and its receipt has {mib} MiB"
    most = max((each["target"] for each in log if each["point"] == "memory"), default=0)
    if scenario.has_history and not scenario.new and most > GPU_GIB:
        yield f"the workers held {most} GiB together, though every peak was known"


def judge_tuning(scenario, log, verdict):
    """A shortcut gives the config that it promises, times nothing, and is named by the merge."""
    if not (launches := [each["target"] for each in log if each["point"] == "launch"]):
        return
    is_first = scenario.autotune == "first"
    if {each["block"] for each in launches} != {FIRST_BLOCK if is_first else BEST_BLOCK}:
        yield f"with autotune={scenario.autotune}, the launches were {launches}"
    has_shortcut = is_first or scenario.has_history
    if any(each["is_timed"] for each in launches) == has_shortcut:
        yield f"the timing of configs was wrongly {'done' if has_shortcut else 'left out'}"
    # The choice of a test that dies is never reported.
    if scenario.must_be_green:
        (group,) = verdict["groups"]
        ways = {way for way, count in (group["autotuning"] or {}).items() if count}
        if ways != {"first" if is_first else "reused" if has_shortcut else "tuned"}:
            yield f"with autotune={scenario.autotune}, the merge reports {ways}"
