"""Read a job matrix from JSON, or from the YAML flow syntax that PyTorch's workflows use."""

import json
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.modes import LEAK_CHECK, NORMAL, RERUN_DISABLED
from pytest_gpushard.support.files import decode, read_text

Row = dict[str, Any]

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
_CONSTRUCTOR_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
"""PyYAML raises these, instead of its own error, when a value does not fit its type."""
_OFF = ("", "false", "0", "no", "off", "null", "none")
_FIX = 'Write {include: [{config: "default", shard: 1, num_shards: 1}]}.'


def read_matrix(given: str) -> list[Row]:
    """Return the rows of a matrix. ``given`` is a file, ``-`` for stdin, or the matrix itself."""
    if not given.strip() or given.lstrip().startswith("{"):
        return parse_matrix(given, "the matrix")
    if given == "-":
        return parse_matrix(decode(sys.stdin.buffer.read(MAX_BYTES + 1), "the input"), "the input")
    return parse_matrix(read_text(Path(given), limit=MAX_BYTES), given)


def parse_matrix(text: str, source: str) -> list[Row]:
    """Return the rows under a matrix's ``include`` key.

    Only an empty ``include`` list means that no job runs. A step that failed leaves blank text.
    """
    document = load_yaml(text, source, _FIX)
    if document is None:
        raise GpushardError(f"{source} is empty. Check the step that should have made it.")
    rows = document.get("include") if isinstance(document, dict) else None
    if not isinstance(rows, list):
        raise GpushardError(f'{source} has no "include" list. {_FIX}')
    for key, values in document.items():
        if values and isinstance(values, list) and key != "include":
            raise GpushardError(
                f'{source} has the key {key!r}, but only the rows under "include" are read. '
                f"List every job there. {_FIX}"
            )
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise GpushardError(f"{source}, row {number}: the row is not an object. {_FIX}")
    return rows


def is_set(row: Mapping[str, Any], flag: str) -> bool:
    """Return whether a row's flag is on. Workflows pass booleans as text, so "false" is off."""
    return str(row.get(flag) or "").strip().lower() not in _OFF


def mode_of(row: Mapping[str, Any]) -> str:
    """Return the name of a row's mode. PyTorch's matrices have a flag for each of its modes."""
    if is_set(row, "rerun_disabled_tests"):
        return RERUN_DISABLED.name
    if is_set(row, "mem_leak_check"):
        return LEAK_CHECK.name
    return str(row.get("mode") or NORMAL.name)


def load_yaml(text: str, source: str, fix: str) -> Any:
    """Parse YAML into values that JSON could hold, and end any error message with ``fix``.

    Dates become text. Aliases are refused, because they can expand without limit.
    """
    import yaml

    if len(text) > MAX_BYTES:
        raise GpushardError(f"{source} is over the limit of {MAX_BYTES >> 20} MiB. {fix}")
    # Editors indent with tabs, which YAML forbids and JSON allows.
    text = text.replace("\t", " ")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                fault = "it is nested too deeply" if depth > MAX_DEPTH else "it uses an alias"
                raise GpushardError(f"{source}, line {event.start_mark.line + 1}: {fault}. {fix}")
        return json.loads(json.dumps(yaml.load(text, _loader()), default=str, allow_nan=False))
    except (yaml.YAMLError, *_CONSTRUCTOR_ERRORS) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it holds a value that JSON cannot"
        raise GpushardError(f"{source}{place}: {problem}. {fix}") from None


@cache
def _loader() -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Keeps a version such as 3.10 from becoming 3.1."""

    def number_or_text(loader: Any, node: Any) -> object:
        number = loader.construct_yaml_float(node)
        return node.value if re.fullmatch(r"[0-9]+\.[0-9]+0", node.value) else number

    Loader.add_constructor("tag:yaml.org,2002:float", number_or_text)
    return Loader
