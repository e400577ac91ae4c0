"""Parsers for the values of settings.

Each takes the value as it was given (text, or any TOML value) and the folder that relative
paths start from. It raises ``ValueError`` with the rest of a sentence about the value.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

MAX_SHARDS = 4096


def text(value: object, base: Path) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty")
    return value.strip()


def texts(value: object, base: Path) -> tuple[str, ...]:
    """A list. Within one text, a line end or a comma outside brackets starts the next entry."""
    entries: list[str] = []
    for each in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(each, str):
            raise ValueError("must be text or a list of texts")
        entries += (entry for line in each.split("\n") for entry in _split_at_commas(line))
    return tuple(entry.strip() for entry in entries if entry.strip())


def _split_at_commas(line: str) -> list[str]:
    # Past the last closing bracket, each opening one would search the rest of the line in vain.
    end = line.rfind("]") + 1
    *closed, last = re.findall(r"(?:\[[^\]]*\]|[^,])+", line[:end]) or [""]
    first, *rest = line[end:].split(",")
    return [*closed, last + first, *rest]


def lines(value: object, base: Path) -> tuple[str, ...]:
    """A list whose entries may hold commas."""
    entries = value if isinstance(value, list | tuple) else [value]
    return tuple(line.strip() for each in entries for line in text(each, base).splitlines())


def paths(value: object, base: Path) -> tuple[Path, ...]:
    return tuple(path(each, base) for each in texts(value, base))


def variables(value: object, base: Path) -> tuple[tuple[str, str], ...]:
    if isinstance(value, dict):
        pairs = [
            (name, "=", str(int(v) if isinstance(v, bool) else v)) for name, v in value.items()
        ]
    else:
        pairs = [line.partition("=") for line in lines(value, base)]
    if not all(name.isidentifier() and equals and "\0" not in v for name, equals, v in pairs):
        raise ValueError("must be NAME=VALUE, such as ENABLE_TMA=1")
    return tuple((name, content) for name, _, content in pairs)


def tags(value: object, base: Path) -> tuple[tuple[str, str], ...]:
    if isinstance(value, dict):
        return tuple(sorted((name, str(label)) for name, label in value.items()))
    pairs = [entry.partition("=") for entry in texts(value, base)]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError("must be KEY=VALUE, such as gpu=h100")
    return tuple(sorted({name.strip(): label.strip() for name, _, label in pairs}.items()))


def sizes(value: object, base: Path) -> tuple[tuple[str, int], ...]:
    from pytest_gpushard.sizes import parse_size

    try:
        return tuple((name, parse_size(size)) for name, size in tags(value, base))
    except ValueError:
        raise ValueError("must be PROBE=SIZE, such as malloc=16MiB") from None


def path(value: object, base: Path) -> Path:
    given = text(value, base)
    if "\0" in given:
        raise ValueError("must be a path without a NUL character")
    if "://" in given:
        raise ValueError(
            "must be a path, not a URL: shards that each download it can get different copies"
        )
    return Path(os.path.abspath(base / os.path.expanduser(given.replace("\\", "/"))))


def source(value: object, base: Path) -> Path | str:
    """A URL stays text."""
    given = text(value, base)
    if "://" in given and not given.lower().startswith(("http://", "https://")):
        raise ValueError("must be a path, or a URL that starts with https:// or http://")
    return given if "://" in given else path(given, base)


def sources(value: object, base: Path) -> tuple[Path | str, ...]:
    """As ``texts``, but a URL keeps its commas unless a space or another URL follows."""
    entries: list[str] = []
    for each in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(each, str):
            raise ValueError("must be text or a list of texts")
        for part in re.split(r"\n|,\s+|,(?=https?://)", each):
            entries += [part] if "://" in part else texts(part, base)
    return tuple(source(entry, base) for entry in entries)


def count(value: object, base: Path) -> int:
    if isinstance(value, bool) or not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(value).strip()):
        raise ValueError("must be a whole number from 1")
    return int(str(value))


def number(value: object, base: Path) -> float:
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?(e-?[0-9]{1,2})?|\.[0-9]+", str(value).strip()):
        raise ValueError("must be a number from 0")
    return float(str(value))


def share(value: object, base: Path) -> float:
    given = str(value).strip()
    fraction = number(given.removesuffix("%").strip(), base) / (100 if given.endswith("%") else 1)
    if fraction > 1 and not given.endswith("%"):
        raise ValueError(f"must be a share such as 0.05. For per cent, write {given}%")
    return fraction


def clock(value: object, base: Path) -> int | str:
    given = str(value).strip().lower().removesuffix("mhz").strip()
    if given != "auto" and not re.fullmatch(r"[1-9][0-9]{1,4}", given):
        raise ValueError("must be a clock in MHz, such as 1280, or auto")
    return given if given == "auto" else int(given)


def switch(value: object, base: Path) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be true or false")
    return word in ("1", "true", "yes", "on")


def digest(value: object, base: Path) -> str:
    """Empty is allowed: a matrix row has no digest before there are timings."""
    given = str(value).strip().lower()
    if not re.fullmatch(r"([0-9a-f]{6,})?", given):
        raise ValueError("must be at least six hex digits of the digest that `gpushard plan` shows")
    return given


def choice(*choices: str) -> Callable[[object, Path], str]:
    def parse(value: object, base: Path) -> str:
        if value not in choices:
            raise ValueError(f"must be one of: {', '.join(choices)}")
        return str(value)

    return parse


def shard(value: object, base: Path) -> tuple[int, int] | str:
    """``(index, count)``, or ``"auto"``, which loading resolves."""
    given = str(value).strip()
    if given == "auto":
        return given
    match = re.fullmatch(r"(-?[0-9]{1,9})\s*/\s*(-?[0-9]{1,9})", given)
    if not match:
        raise ValueError("must be I/N (such as 2/4) or auto; --shard I needs --num-shards N")
    index, total = map(int, match.groups())
    if not 1 <= total <= MAX_SHARDS:
        raise ValueError(f"is out of range: the number of shards must be from 1 to {MAX_SHARDS}")
    if not 1 <= index <= total:
        raise ValueError(f"is out of range: shards are numbered from 1 to {total}")
    return index, total
