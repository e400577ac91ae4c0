"""Keep secrets out of a recorded command line."""

import re
from collections.abc import Mapping, Sequence

MASK = "***"

_SECRET_NAME = (
    r"(?<![a-z])(?:\w*?(?:token|secret|passw(?:or)?d|passphrase|credentials?|apikey)|pass|pwd|key"
    r"|auth|authorization|bearer|cookie|dsn|pat)(?:[-_]?(?:id|value))?"
)
_SHORTEST_SECRET = 8
"""A shorter value of a variable, such as ``1``, would match by chance."""


def masked_words(words: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
    """Mask the values of secret options and variables, and the login and query of URLs."""
    secrets = [
        value
        for name, value in environ.items()
        if len(value) >= _SHORTEST_SECRET and name not in ("PWD", "OLDPWD") and _is_secret(name)
    ]
    masked = []
    for previous, word in zip(("", *words), words, strict=False):
        is_flag = previous.startswith("-") and "=" not in previous
        if is_flag and _is_secret(previous) and not word.startswith("--"):
            word = MASK
        for secret in secrets:
            word = word.replace(secret, MASK)
        word = re.sub(r"(?<=://)([^/\s:]*:.*|[^/\s]*)@", f"{MASK}@", word)
        word = re.sub(r"(://[^?\s]*\?)\S+", rf"\1{MASK}", word)
        masked.append(re.sub(rf"(?is)({_SECRET_NAME}[\"']?(?:=|:(?!:))).+", rf"\1{MASK}", word))
    return tuple(masked)


def may_be_secret(name: str, value: str) -> bool:
    """Return whether a variable's name hints at a secret, or it may hold a URL with a login."""
    words = ("TOKEN", "SECRET", "PASS", "PWD", "KEY", "AUTH", "CRED", "COOKIE", "DSN", "_PAT")
    return "@" in value or any(word in name.upper() for word in words)


def _is_secret(name: str) -> bool:
    return re.search(rf"(?i){_SECRET_NAME}$", name) is not None
