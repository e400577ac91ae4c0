"""Check Triton's release, and find its cache. Importing this does not import Triton."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from pytest_gpushard.errors import GpushardError

_OLDEST, _NEWEST = (3, 6), (3, 9)


def cache_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder that Triton uses with these variables."""
    home = environ.get("TRITON_HOME") or os.path.expanduser("~")
    return Path(os.path.abspath(environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")))


class NotCoveredError(Exception):
    """A kernel cannot be compiled ahead. The message follows a count: "3 gone"."""


def check_version() -> None:
    """Import Triton. Raise an error unless it is a release whose cache key we have checked."""
    try:
        import triton
    except ImportError as error:
        raise GpushardError(
            f"cannot import Triton ({error}), and no other compiler is covered."
        ) from None
    version = str(getattr(triton, "__version__", "of an unknown version"))
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= _NEWEST:
        raise GpushardError(
            f"compiling ahead knows Triton {_OLDEST[0]}.{_OLDEST[1]} to {_NEWEST[0]}.{_NEWEST[1]}, "
            f"and this is Triton {version}."
        )
