"""Mark the kernels of CuPy's that no file of the project can have gone into.

CuPy's key has a kernel's source and options, but not the files that they name. NVRTC looks for a
header only where an option tells it to. nvcc, HIP and Jitify also look elsewhere, so their kernels
are never marked.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from pytest_gpushard.caches.compilers import WHOLE_KEY

_NVRTC_ENTRY = re.compile(r"[0-9a-f]{32,}\w*\.(cubin|ltoir)")
_OPTION_WITHOUT_A_FILE = re.compile(
    r"-D(?!CUPY_USE_JITIFY)\w+(=[\w.+-]*)?"
    r"|--?(std|arch|ftz|fmad|prec-div|prec-sqrt|maxrregcount)=[\w+]+"
    r"|--?(w|dlto|use_fast_math|device-as-default-execution-space|device-debug|generate-line-info)"
)
_INSTALLED_HEADER = re.compile(
    r"""#[ \t]*include[ \t]*[<"]"""
    r"""((cupy|cub|thrust|cuda|cooperative_groups)(/\w+)+(\.\w+)?"""
    r"""|(cuda_(fp\d+|bf16|runtime)|cooperative_groups|math_constants|curand_kernel)\.h"""
    r"""|type_traits|cstdint)[>"]"""
)
_CONTINUED_LINE = re.compile(r"(\\|\?\?/)[ \t\r]*\n")
# A directive has many spellings, so the word alone counts, even in a comment.
_READS_A_FILE = re.compile(r"\b(__has_)?(include|include_next|import|embed)\b")


def mark_if_whole(folder: Path, entry: str, source: str, options: Sequence[str]) -> None:
    """Let later runs use an entry, unless its source or the added options may reach a file."""
    rest = _INSTALLED_HEADER.sub(" ", _CONTINUED_LINE.sub("", source))
    if (
        _NVRTC_ENTRY.fullmatch(entry)
        and all(map(_OPTION_WITHOUT_A_FILE.fullmatch, options))
        and not _READS_A_FILE.search(rest)
    ):
        (folder / f"{entry}.{WHOLE_KEY}").touch()
