"""Let a command finish when the reader of its output has gone, as in ``gpushard merge | head``.

Otherwise the next line printed would end the command, without its files and with exit code 1.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any


class _Output(io.FileIO):
    """Drops what it is given once nobody reads it."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


@contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    """Replace stdout and stderr with streams that drop their text if their pipe is closed."""
    with ExitStack() as stack:
        for redirect, current, stream in (
            (redirect_stdout, sys.stdout, sys.__stdout__),
            (redirect_stderr, sys.stderr, sys.__stderr__),
        ):
            # A program that calls the command may have put a stream of its own there.
            if stream is None or stream is not current:
                continue
            stream.flush()
            tolerant = io.TextIOWrapper(
                io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False)),
                stream.encoding,
                stream.errors,
                line_buffering=True,
            )
            stack.callback(tolerant.flush)
            stack.enter_context(redirect(tolerant))
        yield
