"""Write numbers, names and untrusted text for people to read, and parse their numbers."""

import re
from collections.abc import Iterable

_CONTROL_CHARACTERS = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
_WORKFLOW_COMMAND = re.compile(r"^\s*::|##(?:vso)?\[")
_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

_CUT = "\n*Cut short to fit. The job's log has the rest.*\n"

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def duration(seconds: float) -> str:
    """Return seconds as ``0.42s``, ``12.3s``, ``4m05s`` or ``2h07m``."""
    if seconds < 9.995:
        return f"{seconds:.2f}s"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours}h{minutes:02d}m"


def size_text(size: float) -> str:
    """Return a number of bytes as text, such as ``1.5 MiB``."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(size / 1024**power, 1):g} {_UNITS[power]}"


def parse_size(text: str) -> int:
    """Return the bytes in ``512``, ``64KiB`` or ``1.5 MB``, or raise ``ValueError``.

    Every prefix is a power of 1024.
    """
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(text)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def whole_number(text: str) -> int | None:
    """Return the number that up to 19 ASCII digits spell, or None for any other text."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None


def plural(number: int, noun: str, nouns: str = "") -> str:
    """Return a number with its noun, such as ``2 tests``. ``nouns`` is an irregular plural."""
    if number != 1:
        noun = nouns or noun + "s"
    return f"{number:,} {noun}"


def one_line(text: str) -> str:
    """Escape text so that it cannot start a new line, or command a terminal or a CI runner."""
    if not text.isprintable():
        text = re.sub(_CONTROL_CHARACTERS, lambda match: ascii(match[0])[1:-1], text)
    return _WORKFLOW_COMMAND.sub(lambda match: f"{match[0][:-1]}\\{match[0][-1]}", text)


def without_escapes(text: str) -> str:
    """Remove a terminal's colour codes."""
    return _ESCAPE_CODE.sub("", text)


def listing(entries: Iterable[str], limit: int = 10, indent: str = "  ") -> list[str]:
    """Return a line for each of the first entries, and one that counts the rest."""
    every = list(entries)
    lines = [indent + one_line(entry) for entry in every[:limit]]
    if len(every) > limit:
        lines.append(f"{indent}and {len(every) - limit:,} more")
    return lines


def code(text: str) -> str:
    """Return text as a code span, in which no markup, link or mention takes effect."""
    line = one_line(text) or " "
    ticks = _ticks_for(line, 1)
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"


def fenced(text: str, language: str = "text") -> str:
    """Return text as a code block that nothing in the text can close."""
    ticks = _ticks_for(text, 3)
    lines = (one_line(line.expandtabs()) for line in text.split("\n"))
    return "\n".join([ticks + language, *lines, ticks])


def fit(blocks: Iterable[str], limit: int) -> str:
    """Join as many whole blocks as fit in ``limit`` bytes, and say so if any are left out."""
    kept: list[str] = []
    room = limit - len(_CUT)
    for block in blocks:
        room -= len(block.encode()) + 2
        if room < 0:
            return "\n\n".join(kept) + "\n" + _CUT
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _ticks_for(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
