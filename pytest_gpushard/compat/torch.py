"""Our uses of the private API of torch, where a suite has loaded it."""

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
