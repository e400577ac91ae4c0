"""Our use of CuPy's private API: to see the options of a kernel, which its cache does not save."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

from pytest_gpushard.support.frames import unseen


def watch_nvrtc(note: Callable[[str, str, Sequence[str]], None]) -> Callable[[], None]:
    """Call ``note`` for each kernel that NVRTC compiles. Return a function that undoes this.

    It gets the name of the cache's entry, the source, and the options without CuPy's usual ones,
    which name the folders of its headers and of the toolkit's.
    """
    program = sys.modules["cupy.cuda.compiler"]._NVRTCProgram
    usual_options = sys.modules["cupy._core.core"].assemble_cupy_compiler_options
    real = program.compile

    @wraps(real)
    @unseen
    def compile_and_note(self: Any, options: Sequence[str] = (), *args: Any, **kwargs: Any) -> Any:
        result = real(self, options, *args, **kwargs)
        with suppress(Exception):  # It may be any release. The kernel is then not kept.
            usual = usual_options(())
            entry = os.path.basename(self.name).removesuffix(".cu")
            note(entry, self.src, [each for each in options if each not in usual])
        return result

    def undo() -> None:
        if program.compile is compile_and_note:  # The suite may have put its own on top.
            program.compile = real

    program.compile = compile_and_note
    return undo
