"""Find the ``[tool.gpushard]`` table."""

import sys
from pathlib import Path
from typing import Any

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.pyproject import table_candidates


def find_table(root: Path) -> tuple[Path, dict[str, Any]] | None:
    """The table of the nearest ``pyproject.toml`` that has one, up to the repository's top."""
    for file in table_candidates(root):
        tools = read_toml(file).get("tool")
        table = tools.get("gpushard") if isinstance(tools, dict) else None
        if isinstance(table, dict):
            return file, table
        if table is not None:
            raise GpushardError(f"{file}: tool.gpushard is no table. Write [tool.gpushard].")
    return None


def read_toml(file: Path) -> dict[str, Any]:
    from pytest_gpushard.sources import read_text

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        document: dict[str, Any] = tomllib.loads(read_text(file))
        repr(document)  # Messages quote values, and hex or dotted keys pass the parser's limits.
    except (ValueError, RecursionError) as error:
        raise GpushardError(f"{file} is not valid TOML: {error}. Correct it there.") from None
    return document
