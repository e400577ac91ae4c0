"""Our uses of the private API of torch, where a suite has loaded it."""

import logging
import sys
from functools import partial
from types import FunctionType
from typing import Any


def device_and_modes(torch: Any) -> tuple[str, int, int]:
    """Return what decides where a new tensor lives, and which code intercepts its operations.

    The public ``torch.get_default_device`` imports modules, and may start CUDA.
    """
    native = torch._C
    return (
        native._get_default_device(),
        native._len_torch_function_stack(),
        native._len_torch_dispatch_stack(),
    )


def is_hidden_from_dynamo(wrapper: object, function: object) -> bool:
    """Return whether ``wrapper`` is what ``torch.compiler.disable`` makes of a function."""
    return (
        isinstance(wrapper, FunctionType)
        and wrapper.__globals__.get("__name__") == "torch._dynamo.eval_frame"
        and vars(wrapper).get("__wrapped__") is function
    )


def propagates_at_first(logger: logging.Logger) -> bool:
    """Return ``propagate`` as it is in a new logger. torch turns it off for some artifacts."""
    registry = getattr(sys.modules.get("torch._logging._internal"), "log_registry", None)
    artifact = vars(logger).get("artifact_name")
    return not (registry and artifact and registry.is_off_by_default(artifact))


def end_compile_pools_quickly() -> None:
    """Have Inductor kill its compilers' process at exit, where it would wait for that.

    That process first finishes importing torch, and then takes it apart, which takes seconds.
    """
    module = sys.modules.get("torch._inductor.async_compile")
    for pool in getattr(module, "_pool_set", ()):
        if process := getattr(pool, "process", None):
            process.wait = partial(_kill, process)


def _kill(process: Any, timeout: float | None = None) -> Any:
    process.kill()
    return type(process).wait(process, timeout)


def is_profiling(torch: Any) -> bool:
    """Return whether torch's profiler is recording."""
    return bool(torch.autograd._profiler_enabled())


def fill_free_blocks(torch: Any, byte: int) -> None:
    """Fill the GPU memory that torch's allocator holds but no tensor uses."""
    if torch.cuda.get_allocator_backend() != "native":
        return
    # A CUDA graph keeps data in the free blocks of its own pool.
    segments = [x for x in torch.cuda.memory_snapshot() if not any(x["segment_pool_id"])]
    for index in {each["device"] for each in segments}:
        torch.cuda.synchronize(index)
        blocks = (block for x in segments if x["device"] == index for block in x["blocks"])
        for block in blocks:
            if block["state"] == "inactive":
                place = block["address"], torch.device("cuda", index), block["size"]
                torch._C._construct_storage_from_data_pointer(*place).fill_(byte)
        torch.cuda.synchronize(index)
