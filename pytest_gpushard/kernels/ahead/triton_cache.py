"""Check Triton's release, and find and repair its cache. Importing this does not import Triton.

Triton lists each kernel's files by their absolute paths. A note in the cache says for which folder
those paths were written, so that a run need not read them all to find out.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.support.files import write_text

_NOTE = "gpushard-folder.txt"

_OLDEST, _NEWEST = (3, 6), (3, 9)


def cache_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder that Triton uses with these variables."""
    home = environ.get("TRITON_HOME") or os.path.expanduser("~")
    return Path(os.path.abspath(environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")))


def repair_if_moved(folder: Path) -> None:
    """Point the cache's entries at the files beside them, unless the note says that they do."""
    note = folder / _NOTE
    with suppress(OSError, ValueError):
        if note.read_text(encoding="utf-8") == str(folder):
            return
    for group in folder.glob("*/__grp__*.json"):
        try:
            old = json.loads(group.read_bytes())["child_paths"]
            new = {name: str(group.with_name(name)) for name in old}
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            continue  # Triton compiles such a kernel again.
        if new != old and all(map(os.path.exists, new.values())):
            write_text(group, json.dumps({"child_paths": new}))
    write_text(note, str(folder))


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
