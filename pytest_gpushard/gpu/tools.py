"""Ask a vendor's tool, and read answers in which any part may be missing or ``N/A``."""

import json
import shutil
import subprocess
from collections.abc import Mapping

from pytest_gpushard.sizes import whole_number

TIMEOUT_SECONDS = 20.0
"""A wedged driver makes its tool hang."""


def ask(environ: Mapping[str, str], tool: str, *arguments: str) -> str:
    """What a tool prints, or nothing if it is missing, fails or hangs."""
    program = shutil.which(tool, path=environ.get("PATH", ""))
    if program is None:
        return ""
    try:
        answer = subprocess.run(
            [program, *arguments],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
    return answer.stdout.decode(errors="replace")


def ask_json(environ: Mapping[str, str], tool: str, *arguments: str) -> object:
    """The JSON that a tool prints, past any warnings before and after it."""
    lines = ask(environ, tool, *arguments).splitlines()
    for start, line in enumerate(lines[:100]):
        if line.lstrip().startswith(("{", "[")):
            try:
                return json.JSONDecoder().raw_decode("\n".join(lines[start:]).lstrip())[0]
            except (ValueError, RecursionError):
                if not line.startswith("[") or line.strip() == "[":
                    break  # Broken JSON, and no "[WARNING] ..." line.
    return None


def value_at(data: object, *keys: str) -> object:
    """The value under nested keys, whose case differs between the releases of a tool."""
    for key in keys:
        entries = data.items() if isinstance(data, dict) else ()
        data = next((value for name, value in entries if name.lower() == key.lower()), None)
    return data


def text_at(data: object, *keys: str) -> str:
    value = value_at(data, *keys)
    text = str(value).strip() if isinstance(value, str | int) else ""
    return "" if text == "N/A" or text.startswith("[") else text


def number_at(data: object, *keys: str) -> int | None:
    return whole_number(text_at(data, *keys).partition(" ")[0])
