"""Find the ``pyproject.toml`` files that may hold our table, without parsing any.

Every pytest run does this, so it imports nothing of ours.
"""

from collections.abc import Iterator
from pathlib import Path


def table_candidates(root: Path) -> Iterator[Path]:
    """Nearest first, up to the repository's top."""
    for folder in (root, *root.parents):
        if _mentions_us(folder / "pyproject.toml"):
            yield folder / "pyproject.toml"
        if (folder / ".git").exists():
            break


def _mentions_us(file: Path) -> bool:
    """Other than as a dependency. Dropping the zero bytes lets this read UTF-16 too."""
    try:
        content = file.read_bytes().replace(b"\0", b"")
    except OSError:
        return False
    return content.count(b"gpushard") > content.count(b"pytest-gpushard")
