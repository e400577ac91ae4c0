"""Define how a setting is declared, and parse the values of each kind of setting.

Each parser takes the value as it was given (text, or any TOML value) and the folder that relative
paths start from. For a bad value it raises ``ValueError`` with the end of a sentence, such as
"must be true or false". The loader puts the setting's name and value in front.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")
D = TypeVar("D")

SWITCH_ENDINGS = {"": True, "=true": True, "=false": False}
"""What may follow a switch's flag in the same word. The next word is never its value."""
MAX_SHARDS = 4096
_QUEUE_URL = (
    r"(?a)(redis|valkey)s?://([^\s/?#\[\]\x80-\U0010ffff]*@)?"
    r"([\w.-]+|\[[\da-fA-F]*:[\da-fA-F:]+\])(:\d{1,5})?(/\d*)?"
    # The client takes any option here, also a password, which would be harder to keep secret.
    r"([?&]ssl_(ca_certs|ca_path|certfile|keyfile|cert_reqs|check_hostname)=[^&@#\s]+)*"
)


class Setting(Generic[T, D]):
    """A descriptor that declares one setting. Reading it gives a ``T``, or the default, a ``D``.

    The attribute's name gives the setting its other names: ``history_runs`` is the key
    ``history-runs``, the flag ``--gpushard-history-runs`` and the variable
    ``GPUSHARD_HISTORY_RUNS``.
    """

    def __init__(
        self,
        parse: Callable[[Any, Path], T],
        default: D,
        metavar: str,
        help: str,
        *,
        repeatable: bool = False,
    ) -> None:
        self.parse = parse
        self.default = default
        self.metavar = metavar
        self.help = help
        self.repeatable = repeatable

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.dest = f"gpushard_{attribute}"
        self.name = attribute.replace("_", "-")
        self.flag = f"--gpushard-{self.name}"
        self.variable = f"GPUSHARD_{attribute.upper()}"

    def __get__(self, settings: SettingsBase, owner: type) -> T | D:
        value: T | D = settings.values.get(self.name, self.default)
        return value

    @property
    def is_switch(self) -> bool:
        """Return whether the setting is true or false, so that its flag needs no value."""
        return isinstance(self.default, bool)

    def arguments(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each form of the flag, with the keywords that declare it to argparse."""
        if self.is_switch:
            # argparse looks a whole word up before it splits that at "=". With an optional value
            # instead, the flag would swallow a path that follows it.
            for ending, value in SWITCH_ENDINGS.items():
                yield self.flag + ending, {"action": "store_const", "const": value}
        else:
            action = "append" if self.repeatable else "store"
            yield self.flag, {"action": action, "metavar": self.metavar}


class SettingsBase:
    """The values that were given, where each came from, and the paths that follow from them."""

    def __init__(
        self,
        root: Path,
        values: Mapping[str, Any] | None = None,
        origins: Mapping[str, str] | None = None,
        configs: tuple[str, ...] = (),
    ) -> None:
        self.root = root
        self.values = values or {}
        self.origins = origins or {}
        self.configs = configs
        """The names under ``[tool.gpushard.configs]``."""
        self.from_store: tuple[Path | None, list[str]] | None = None
        """The copy of the store's timings and the warnings about it, once they are fetched."""
        self.needs_agreement = True
        """Whether other jobs must get the same timings as this one."""
        self._owns_state_dir = "dir" not in self.values or not os.path.exists(self.state_dir)

    @classmethod
    def declared(cls) -> dict[str, Setting[Any, Any]]:
        """Return every setting by name, in the order of declaration."""
        return {each.name: each for each in vars(cls).values() if isinstance(each, Setting)}

    @property
    def state_dir(self) -> Path:
        """Return the folder that holds receipts, downloads and the history."""
        folder: Path = self.values.get("dir", self.root / ".gpushard")
        return folder

    def hide_state_dir(self) -> None:
        """Write a ``.gitignore`` in the state folder, if that folder exists.

        A folder that the user named and that existed before may hold other files, so it is skipped.
        """
        if self._owns_state_dir:
            with suppress(OSError), (self.state_dir / ".gitignore").open("x") as file:
                file.write("*\n")

    @property
    def runs_dir(self) -> Path:
        """Return the folder for receipts."""
        return self.state_dir / "runs"

    @property
    def downloads_dir(self) -> Path:
        """Return the folder for copies of downloaded lists."""
        return self.state_dir / "downloads"

    @property
    def history_path(self) -> Path:
        """Return the path of the history database."""
        return self.state_dir / "history.db"


def or_off(parse: Callable[[object, Path], T]) -> Callable[[object, Path], T | None]:
    """Return a parser that also takes ``off``, which undoes a value from the table."""
    return lambda value, base: None if str(value).strip().lower() == "off" else parse(value, base)


def text(value: object, base: Path) -> str:
    """Parse text that is not empty, and strip the spaces around it."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty")
    return value.strip()


def texts(value: object, base: Path) -> tuple[str, ...]:
    """Parse a list of texts. A line end, or a comma outside brackets, also separates entries."""
    entries: list[str] = []
    for each in _as_list(value):
        if not isinstance(each, str):
            raise ValueError("must be text or a list of texts")
        entries += (entry for line in each.split("\n") for entry in _split_at_commas(line))
    return tuple(entry.strip() for entry in entries if entry.strip())


def _split_at_commas(line: str) -> list[str]:
    # Use the regex only up to the last "]". After it, each "[" would scan the rest of the line,
    # which takes quadratic time.
    end = line.rfind("]") + 1
    *closed, last = re.findall(r"(?:\[[^\]]*\]|[^,])+", line[:end]) or [""]
    first, *rest = line[end:].split(",")
    return [*closed, last + first, *rest]


def modules(value: object, base: Path) -> tuple[str, ...] | str:
    """Parse a list of modules. ``auto`` and ``off`` are returned as they are."""
    names = texts(value, base)
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("must be auto, off, or modules such as torch,triton")
    return names[0] if names in (("auto",), ("off",)) else names


def lines(value: object, base: Path) -> tuple[str, ...]:
    """Parse a list whose entries may hold commas. Only a line end separates them."""
    given = [each for each in _as_list(value) if each != ""]
    return tuple(line.strip() for each in given for line in text(each, base).splitlines())


def paths(value: object, base: Path) -> tuple[Path, ...]:
    """Parse a list of paths."""
    return tuple(path(each, base) for each in texts(value, base))


def variables(value: object, base: Path) -> tuple[tuple[str, str], ...]:
    """Parse environment variables, from a table or from ``NAME=VALUE`` lines, into pairs."""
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
    """Parse a table, or ``KEY=VALUE`` entries, into pairs sorted by key."""
    if isinstance(value, dict):
        return tuple(sorted((name, str(label)) for name, label in value.items()))
    pairs = [entry.partition("=") for entry in texts(value, base)]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError("must be KEY=VALUE, such as gpu=h100")
    return tuple(sorted({name.strip(): label.strip() for name, _, label in pairs}.items()))


def sizes(value: object, base: Path) -> tuple[tuple[str, int], ...]:
    """Parse entries such as ``malloc=16MiB`` into pairs of name and bytes."""
    from pytest_gpushard.support.text import parse_size

    try:
        return tuple((name, parse_size(size)) for name, size in tags(value, base))
    except ValueError:
        raise ValueError("must be PROBE=SIZE, such as malloc=16MiB") from None


def path(value: object, base: Path) -> Path:
    """Parse a path, and make it absolute. ``~`` is expanded, and either slash is accepted."""
    given = text(value, base)
    if "\0" in given:
        raise ValueError("must be a path without a NUL character")
    if "://" in given:
        raise ValueError(
            "must be a path, not a URL: shards that each download it can get different copies"
        )
    return Path(os.path.abspath(base / os.path.expanduser(given.replace("\\", "/"))))


def source(value: object, base: Path) -> Path | str:
    """Parse a path or an HTTP(S) URL. A URL is returned as text."""
    given = text(value, base)
    if "://" in given and not given.lower().startswith(("http://", "https://")):
        raise ValueError("must be a path, or a URL that starts with https:// or http://")
    return given if "://" in given else path(given, base)


def store(value: object, base: Path) -> Path | str:
    """Parse a folder, a URL, ``git`` or ``git:BRANCH``. The word may be in any case."""
    given = text(value, base)
    if "://" in given:
        return given
    word, _, branch = map(str.strip, given.partition(":"))
    if given.startswith("git@"):
        raise ValueError("must be 'git', which uses the project's own remote, a folder or a URL")
    if word.lower() != "git":
        return path(given, base)
    if not branch:
        return "git"
    if not re.fullmatch(r"\w[\w-]*([./]\w[\w-]*)*", branch):
        raise ValueError("must name a branch after 'git:', such as git:gpushard-data")
    return f"git:{branch}"


def queue(value: object, base: Path) -> str:
    """Parse the URL of a Valkey or Redis server."""
    given = text(value, base)
    if not re.fullmatch(_QUEUE_URL, given):
        raise ValueError(
            "must look like redis://HOST:PORT, or rediss://USER:PASSWORD@HOST:PORT for TLS. "
            "In a password, write special characters in the form %2F. Options such as "
            "?ssl_ca_certs=FILE may follow, but only those for TLS"
        )
    return given


def sources(value: object, base: Path) -> tuple[Path | str, ...]:
    """Parse a list of paths and URLs. A URL keeps a comma unless a space or a URL follows it."""
    entries: list[str] = []
    for each in _as_list(value):
        if not isinstance(each, str):
            raise ValueError("must be text or a list of texts")
        for part in re.split(r"\n|,\s+|,(?=https?://)", each):
            entries += [part] if "://" in part else texts(part, base)
    return tuple(source(entry, base) for entry in entries)


def count(value: object, base: Path) -> int:
    """Parse a whole number that is 1 or more."""
    if isinstance(value, bool) or not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(value).strip()):
        raise ValueError("must be a whole number, 1 or more")
    return int(str(value))


def whole(value: object, base: Path) -> int:
    """Parse a whole number that is 0 or more."""
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()):
        raise ValueError("must be a whole number, 0 or more")
    return int(str(value))


def number(value: object, base: Path) -> float:
    """Parse a number that is 0 or more."""
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?(e-?[0-9]{1,2})?|\.[0-9]+", str(value).strip()):
        raise ValueError("must be a number, 0 or more")
    return float(str(value))


def share(value: object, base: Path) -> float:
    """Parse a fraction, written as ``0.05`` or ``5%``."""
    given = str(value).strip()
    if given.endswith("%"):
        return number(given.removesuffix("%").strip(), base) / 100
    fraction = number(given, base)
    if fraction > 1:
        raise ValueError(f"must be a share such as 0.05. For per cent, write {given}%")
    return fraction


def clock(value: object, base: Path) -> int | str:
    """Parse a clock in MHz, or ``auto``."""
    given = str(value).strip().lower().removesuffix("mhz").strip()
    if given != "auto" and not re.fullmatch(r"[1-9][0-9]{1,4}", given):
        raise ValueError("must be a clock in MHz, such as 1280, or auto, or off")
    return given if given == "auto" else int(given)


def switch(value: object, base: Path) -> bool:
    """Parse a boolean: 1, true, yes or on, and their opposites."""
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be true or false")
    return word in ("1", "true", "yes", "on")


def digest(value: object, base: Path) -> str:
    """Parse a plan's digest. It may be empty, as in a matrix row when there are no timings yet."""
    given = str(value).strip().lower()
    if not re.fullmatch(r"([0-9a-f]{6,})?", given):
        raise ValueError("must be at least six hex digits of the digest that `gpushard plan` shows")
    return given


def choice(*choices: str) -> Callable[[object, Path], str]:
    """Return a parser that accepts only these words."""

    def parse(value: object, base: Path) -> str:
        if value not in choices:
            raise ValueError(f"must be one of: {', '.join(choices)}")
        return str(value)

    return parse


def table(
    parsers: Mapping[str, Callable[[object, Path], Any]],
) -> Callable[[object, Path], tuple[tuple[str, Any], ...]]:
    """Return a parser for a table, or ``KEY=VALUE`` entries, with one parser for each key."""

    def parse(value: object, base: Path) -> tuple[tuple[str, Any], ...]:
        try:
            given = value if isinstance(value, dict) else dict(tags(value, base))
        except ValueError:
            raise ValueError("must be a table, or KEY=VALUE") from None
        parsed = {}
        for key, each in given.items():
            name = key.replace("_", "-")
            if name not in parsers:
                hint = suggestion(name, parsers) or f"The keys are {', '.join(parsers)}"
                raise ValueError(f"has an unknown key {key!r}. {hint}")
            try:
                parsed[name] = parsers[name](each, base)
            except ValueError as error:
                raise ValueError(f"has a bad value: {name} {error}") from None
        return tuple(parsed.items())

    return parse


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a question that offers the nearest known key, or "" if none is near."""
    import difflib

    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""


def shard(value: object, base: Path) -> tuple[int, int] | str:
    """Parse ``I/N`` into ``(index, count)``. ``auto`` is returned as is, for the loader."""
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


def _as_list(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]
