"""Repair a Triton cache that has been moved.

Triton lists each kernel's files by their absolute paths. A note in the cache says for which folder
those paths were written, so that a run need not read them all to find out.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from pytest_gpushard.support.files import write_text

_NOTE = "gpushard-folder.txt"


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
            continue  # A damaged list has no paths to repair.
        if new != old and all(map(os.path.exists, new.values())):
            write_text(group, json.dumps({"child_paths": new}))
    write_text(note, str(folder))
