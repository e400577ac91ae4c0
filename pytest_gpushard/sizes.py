"""Sizes in bytes and whole numbers, as people write and read them."""

import re

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def size_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(size / 1024**power, 1):g} {_UNITS[power]}"


def parse_size(text: str) -> int:
    """``512``, ``64KiB``, ``1.5 MB``: every prefix is a power of 1024. Raises ``ValueError``."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(text)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def whole_number(text: str) -> int | None:
    """None for any other text, and for more digits than a real figure has."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None
