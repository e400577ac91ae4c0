"""Fill the memory that torch hands out, so that a read of what nothing has written shows.

New tensors are filled as they are allocated, which also covers a buffer that the same test has
freed. The GPU's free blocks are filled before the test, for code that allocates in another way or
reads past its tensor.
"""

import warnings
from functools import partial
from typing import Any

from pytest_gpushard.compat.torch import fill_free_blocks, is_profiling

_ALLOCATORS = ("empty.memory_format", "empty_strided")
"""All of torch's ways to get an unwritten tensor end in these."""
_MAX_HOST_BYTES = 1 << 30
"""A larger tensor on the host may count on never being touched."""


class DirtyMemory:
    """Fills memory with ``byte``, unless that is None."""

    def __init__(self, torch: Any) -> None:
        self.byte: int | None = None
        self._torch = torch
        self._library = torch.library.Library("aten", "IMPL")
        if not hasattr(torch.library, "get_kernel"):  # Then only free blocks are filled.
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each operator that is replaced.
            for device in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
                for name in _ALLOCATORS:
                    real = torch.library.get_kernel(f"aten::{name}", device)
                    ours = partial(self._allocate, real)
                    self._library.impl(name, ours, device, with_keyset=True)

    def start(self, byte: int) -> None:
        """Fill the free blocks now, and each new tensor from now on."""
        if self._torch.cuda.is_initialized():
            fill_free_blocks(self._torch, byte)
        self.byte = byte

    def close(self) -> None:
        """Give torch its own operators back."""
        del self._library

    def _allocate(self, real: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = real.call_boxed(keys, *args, **kwargs)
        # A test that profiles would count our kernels. A fill itself allocates an empty tensor.
        if self.byte is not None and tensor.numel() and not is_profiling(self._torch):
            if tensor.is_cuda:
                self._fill_on_gpu(tensor)
            elif tensor.untyped_storage().nbytes() <= _MAX_HOST_BYTES:
                tensor.untyped_storage().fill_(self.byte)
        return tensor

    def _fill_on_gpu(self, tensor: Any) -> None:
        cuda = self._torch.cuda
        if cuda.is_current_stream_capturing():  # Each replay of the graph would fill it again.
            return
        stream = cuda.current_stream(tensor.device)
        was_idle = stream.query()
        tensor.untyped_storage().fill_(self.byte)
        # Another stream may write the tensor next. To wait for a busy stream would hide races.
        while was_idle and not stream.query():
            pass
