"""Keep secrets out of what is recorded: command lines, test ids, messages and output."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote, unquote

MASK = "***"

_SURE_WORDS = (
    r"token|secrets?|passw(?:or)?d|passphrase|credentials?|webhook|connection_?string"
    r"|(?:api|access|private|secret)_?keys?"
)
_LIKELY_WORDS = r"pass|pwd|key|auth(?:orization)?|bearer|cookie|dsn|creds?|jwt"
"""These count only as whole words, since they also stand in ``bypass`` and ``monkey``."""
_SECRET_NAME = rf"(?<![a-z])(?:\w*?(?:{_SURE_WORDS})|{_LIKELY_WORDS}|pat)(?:[-_]?(?:id|value))?"
_SECRET_VARIABLE = re.compile(rf"(?i)(?:{_SURE_WORDS})(?![a-z])|(?<![a-z])(?:creds|jwt)$")
_ABOUT_A_SECRET = re.compile(
    r"^(OLD)?PWD$|_(FILE|PATH|DIR|NAME|TYPE|MODE|SOURCE|USER|USERNAME|USR)$", re.IGNORECASE
)
"""Variables such as ``HF_TOKEN_PATH`` and GitHub's ``GITHUB_SECRET_SOURCE`` hold no secret."""
_URL_LOGIN = re.compile(r"://(?:[^/\s:@]*:([^/\s]+)|([^/\s:@]{20,}))@")
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_SHORTEST_SECRET = 8
"""A shorter value of a variable, such as ``1``, would match by chance."""
_SHORTEST_PART = 6
"""This is enough for a value that is surely a secret, or for the end of one that is cut off."""
_SHORTEST_PIECE = 10
"""So much of a token does not stand in a text by chance."""
_TOKEN = re.compile(rf"(?![/~.])(?!.*://)\S{{{_SHORTEST_PIECE},}}")
"""Pieces of a path, a URL or a sentence are ordinary text."""


class Secrets:
    """Masks the values that the secret-looking variables of an environment have now."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._names: dict[str, str] = {}
        for name, value in environ.items():
            for each in _spellings(name, value):
                self._names[each] = min(name, self._names.get(each, name))
        # The longest goes first, since one secret may hold another.
        self._values = sorted(self._names, key=lambda each: (-len(each), each))

    def mask(self, text: str) -> str:
        """Mask each secret, and the pieces that pytest shows in diffs, reprs and ``tmp_path``."""
        for value in self._values:
            text = text.replace(value, MASK).replace(_as_folder(value), MASK)
        # pytest shortens a long value to its two ends, with "..." between them.
        for value in self._values if "..." in text else ():
            if value[:_SHORTEST_PART] in text or value[-_SHORTEST_PART:] in text:
                for length in range(len(value) - 1, _SHORTEST_PART - 1, -1):
                    text = text.replace(f"{value[:length]}...", f"{MASK}...")
                    text = text.replace(f"...{value[-length:]}", f"...{MASK}")
        for value in self._values:
            if _TOKEN.fullmatch(value) and _SECRET_VARIABLE.search(self._names[value]):
                text = _without_pieces(text, value)
        return text

    def mask_id(self, name: str) -> str:
        """Mask a test's parameters. The rest comes from the source, and must still find the test.

        The mask ends in the variable's name. So shards with different tokens agree on an id, and
        tests of two variables keep different ids.
        """
        if not self._values or "[" not in name:
            return name
        function, bracket, parameters = name.partition("[")
        for value in self._values:
            parameters = parameters.replace(value, MASK + self._names[value])
        return function + bracket + parameters

    def mask_ids_in_json(self, data: bytes) -> bytes:
        """Mask every test id in a JSON document."""
        text = data.decode()
        if not any(value in text or json.dumps(value)[1:-1] in text for value in self._values):
            return data
        return _JSON_STRING.sub(lambda s: json.dumps(self.mask_id(json.loads(s[0]))), text).encode()


def masked_words(words: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
    """Mask the values of secret options and variables, and the login and query of URLs."""
    secrets = Secrets(environ)
    masked = []
    for previous, word in zip(("", *words), words, strict=False):
        is_flag = previous.startswith("-") and "=" not in previous
        if is_flag and _is_secret(previous) and not word.startswith("--"):
            word = MASK
        word = secrets.mask(word)
        word = re.sub(r"(?<=://)([^/\s:]*:.*|[^/\s]*)@", f"{MASK}@", word)
        word = re.sub(r"(://[^?\s]*\?)\S+", rf"\1{MASK}", word)
        masked.append(re.sub(rf"(?is)({_SECRET_NAME}[\"']?(?:=|:(?!:))).+", rf"\1{MASK}", word))
    return tuple(masked)


def may_be_secret(name: str, value: str) -> bool:
    """Return whether a variable's name hints at a secret, or it may hold a URL with a login."""
    return "@" in value or bool(re.search(rf"(?i){_SURE_WORDS}|{_LIKELY_WORDS}|_pat", name))


def _as_folder(text: str) -> str:
    """Return a text as pytest spells it in the name of ``tmp_path``."""
    return re.sub(r"\W", "_", text)


def _without_pieces(text: str, token: str) -> str:
    """Mask each long stretch of the text that also stands in the token."""
    # Every such stretch holds one of these blocks, which are quick to look for.
    half = _SHORTEST_PIECE // 2
    spellings = (token, _as_folder(token))
    blocks = (
        each[at : at + half] for each in spellings for at in range(0, len(token) - half + 1, half)
    )
    if not any(block in text for block in blocks):
        return text
    both = "\0".join(spellings)
    parts, start, at = [], 0, 0
    while (end := at + _SHORTEST_PIECE) <= len(text):
        if text[at:end] in both:
            while end < len(text) and text[at : end + 1] in both:
                end += 1
            parts.append(text[start:at])
            start = at = end
        else:
            at += 1
    return MASK.join([*parts, text[start:]])


@lru_cache(maxsize=4096)
def _spellings(name: str, value: str) -> frozenset[str]:
    """Return a variable's secrets as they are, and as a repr, an id, JSON or a URL shows them."""
    return frozenset(
        spelling
        for each in _secrets_in(name, value.strip())
        for spelling in (
            each,
            repr(each)[1:-1],
            each.encode("unicode_escape").decode(),
            json.dumps(each)[1:-1],
            quote(each, safe="", errors="replace"),
        )
    )


def _secrets_in(name: str, value: str) -> Iterator[str]:
    for password, token in _URL_LOGIN.findall(value):
        if len(login := password or token) >= _SHORTEST_SECRET:
            yield from (login, unquote(login))
    if _ABOUT_A_SECRET.search(name):
        return
    is_surely_secret = _SECRET_VARIABLE.search(name) is not None
    shortest = _SHORTEST_PART if is_surely_secret and not value.isdigit() else _SHORTEST_SECRET
    if len(value) >= shortest and (is_surely_secret or _is_secret(name)):
        yield value
        # A traceback indents each line of a private key, and a message keeps only the first.
        lines = map(str.strip, value.splitlines())
        yield from (line for line in lines if len(line) >= 2 * _SHORTEST_SECRET)


def _is_secret(name: str) -> bool:
    return re.search(rf"(?i){_SECRET_NAME}$", name) is not None
