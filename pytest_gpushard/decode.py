"""Check parsed JSON against a Python type, and build a value of that type.

Describe a format as a dataclass or a named tuple. Fields with a default are optional, and unknown
keys are ignored::

    class Job(NamedTuple):
        workers: Annotated[int, Range(1, 8)]
        labels: tuple[str, ...] = ()

    decode_as(Job, {"workers": 2})  # Job(workers=2, labels=())
    decode_as(Job, {"workers": 2, "labels": [7]})  # item 1 of "labels" must be text, not 7

A field may be ``str``, ``bool``, ``int``, ``float``, ``Any``, a ``Literal``, ``X | None``, a tuple
whose items have one type, ``Mapping[str, X]``, another such class, or a type annotated with one
``Range`` or ``Rule``. One mapping may be annotated with ``OTHER_KEYS``, to take the unknown keys.
"""

import inspect
import reprlib
import types
from collections.abc import Callable, Mapping
from dataclasses import fields as fields_of
from dataclasses import is_dataclass
from functools import cache
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NoReturn,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

T = TypeVar("T")
Decoder = Callable[[Any], Any]

OTHER_KEYS = object()
"""Marks the field whose entries are stored as keys of the record itself."""

_LARGEST = 1e100
"""The limit on numbers. No real figure is near it, and sums and ratios below it stay finite."""


class Range(NamedTuple):
    """Limits an ``int`` or a ``float``. Both ends are allowed."""

    lowest: float
    highest: float


class Rule(NamedTuple):
    """Adds a condition to a type. ``expected`` completes the sentence "It must be ..."."""

    holds: Callable[[Any], object]
    expected: str


class DecodeError(ValueError):
    """A value does not fit its type. The caller adds the file and the fix to the message."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []
        """The fields, keys and items that hold the value, innermost first."""

    def __str__(self) -> str:
        return f"{' of '.join(self.path) or 'it'} {self.args[0]}"


def decode_as(kind: type[T], value: object) -> T:
    """Return parsed JSON as a ``kind``, or raise ``DecodeError``."""
    decoded: T = decoder_for(kind)(value)  # type: ignore[arg-type]
    return decoded


def without_defaults(value: Any) -> Any:
    """Return a value for ``encode``, without the fields of named tuples that have their default."""
    if hasattr(value, "_asdict"):
        usual = value._field_defaults
        value = {x: each for x, each in value._asdict().items() if each != usual.get(x, ...)}
    if isinstance(value, dict):
        return {key: without_defaults(each) for key, each in value.items()}
    return tuple(map(without_defaults, value)) if isinstance(value, tuple) else value


def encode(value: Any) -> Any:
    """Return a value of the allowed types as plain JSON data."""
    if isinstance(value, (str, int, float)):  # Most values are, and the checks below are slow.
        return value
    if is_dataclass(value):
        return {each.name: encode(getattr(value, each.name)) for each in fields_of(value)}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: encode(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return list(map(encode, value))
    return value


@cache
def decoder_for(hint: Any) -> Decoder:
    """Return a function that checks parsed JSON against ``hint`` and builds a value of it."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda value: value
    if hint is float:
        return _number
    if hint is int:
        return _whole_number
    if hint in (str, bool):
        expected = "text" if hint is str else "true or false"
        return lambda value: value if type(value) is hint else _refuse(value, expected)
    if origin is Literal:
        # Each choice is returned as our own string, so that a million attempts share one copy.
        expected = f"one of {', '.join(map(repr, arguments))}"
        return lambda value: (
            arguments[arguments.index(value)] if value in arguments else _refuse(value, expected)
        )
    if origin in (Union, types.UnionType):
        present = decoder_for(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is Annotated:
        if isinstance(arguments[1], Range):
            return _range_decoder(*arguments)
        return _rule_decoder(*arguments)
    if origin is tuple:
        return _tuple_decoder(arguments[0], None if ... in arguments else len(arguments))
    if origin in (Mapping, dict):
        return _mapping_decoder(arguments[1])
    if origin is not None:
        raise TypeError(f"{hint} cannot be decoded")
    return _record_decoder(hint)


def _record_decoder(kind: Any) -> Decoder:
    hints = get_type_hints(kind, include_extras=True)
    rest = next((name for name, hint in hints.items() if OTHER_KEYS in get_args(hint)), "")
    fields = {name: decoder_for(hint) for name, hint in hints.items() if name != rest}
    decode_other = decoder_for(get_args(get_args(hints[rest])[0])[1]) if rest else None

    def decode_record(data: Any) -> Any:
        if type(data) is not dict:
            _refuse(data, "an object")
        given: dict[str, Any] = {}
        try:
            for name, value in data.items():
                if name in fields:
                    given[name] = fields[name](value)
                elif decode_other:
                    given.setdefault(rest, {})[name] = decode_other(value)
            try:
                return kind(**given)
            except TypeError:
                # A required field is absent. Finding it only now keeps valid records fast.
                parameters = inspect.signature(kind).parameters.values()
                required = (each.name for each in parameters if each.default is each.empty)
                name = next(each for each in required if each not in given)
                raise DecodeError("is missing") from None
        except DecodeError as error:
            error.path.append(f'"{name}"')
            raise

    return decode_record


def _tuple_decoder(item_hint: Any, length: int | None) -> Decoder:
    decode_item = decoder_for(item_hint)
    expected = "a list" if length is None else f"a list of {length} items"

    def decode_tuple(data: Any) -> tuple[Any, ...]:
        if type(data) is not list or length not in (None, len(data)):
            _refuse(data, expected)
        # Lists of test names are long, so check them without a call for each name.
        if item_hint is str and set(map(type, data)) <= {str}:
            return tuple(data)
        items = []
        try:
            for item in data:
                items.append(decode_item(item))
        except DecodeError as error:
            error.path.append(f"item {len(items) + 1}")
            raise
        return tuple(items)

    return decode_tuple


def _mapping_decoder(value_hint: Any) -> Decoder:
    decode_value = decoder_for(value_hint)

    def decode_mapping(data: Any) -> dict[str, Any]:
        if type(data) is not dict:
            _refuse(data, "an object")
        if value_hint is Any:
            return data  # There is nothing to check, so a large table is not copied.
        entries = {}
        try:
            for key, value in data.items():
                entries[key] = decode_value(value)
        except DecodeError as error:
            error.path.append(f"{key!r:.200}")
            raise
        return entries

    return decode_mapping


def _range_decoder(kind: type, limits: Range) -> Decoder:
    """Return a decoder that keeps a number as written, so that a rewrite does not change it."""
    lowest, highest = limits
    noun = "a whole number" if kind is int else "a number"

    def decode_in_range(value: Any) -> Any:
        if type(value) not in (int, kind) or not lowest <= value <= highest:
            _refuse(value, f"{noun} from {lowest:g} to {highest:g}")
        return value

    return decode_in_range


def _rule_decoder(hint: Any, rule: Rule) -> Decoder:
    decode = decoder_for(hint)

    def decode_by_rule(value: Any) -> Any:
        decoded = decode(value)
        return decoded if rule.holds(decoded) else _refuse(value, rule.expected)

    return decode_by_rule


def _number(value: Any) -> float:
    if type(value) is float and abs(value) <= _LARGEST:
        # Dividing by a tiny number could overflow, so it counts as zero.
        return value if abs(value) >= 1 / _LARGEST else 0.0
    if type(value) is not int or abs(value) > _LARGEST:
        _refuse(value, f"a number within {_LARGEST:g} of zero")
    return float(value)


def _whole_number(value: Any) -> int:
    if type(value) is not int or abs(value) > _LARGEST:
        _refuse(value, f"a whole number within {_LARGEST:g} of zero")
    return value


def _refuse(value: object, expected: str) -> NoReturn:
    raise DecodeError(f"must be {expected}, not {reprlib.repr(value):.60}")
