"""Encodes `turn.memory`, `turn.state` and the results of steps as JSON that reads back exactly.

The server keeps the text as it is written, so plain JSON needs nothing more. Any other value, and an integer of more
than 64 bits, becomes an object with one of the keys below. This is part of the stored format.
"""

import json
import math
from collections.abc import Callable
from typing import Any

from ._public_json import Refused
from ._text import is_well_formed

# An object with one of these as its only key stands for what the function makes of that key's value.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "a2ad/dict": dict,
    "a2ad/tuple": tuple,
    "a2ad/int": lambda digits: int(digits, 16),
    "a2ad/float": float,
    "a2ad/str": lambda escaped: escaped.encode().decode("unicode_escape"),
}

# The server parses 127 levels, of which the checkpoint takes two, and the object around a scalar one more.
_MAX_DEPTH = 124
_TYPES = (str, int, float, dict, list, tuple)


def encode(value: Any, name: str, *, takes_subclasses: bool = False) -> Any:
    """Returns the value's stored form, or raises an error that names the part which cannot be stored.

    An instance of a subclass, such as a `Counter`, would come back as a plain value that behaves differently. It is
    refused unless `takes_subclasses` is true.
    """
    try:
        return _Encoder(takes_subclasses).encode(value, 0)
    except Refused as refused:
        raise refused.named(name) from None


def decode(stored: Any) -> Any:
    """Returns a new value that shares nothing with its stored form."""
    if isinstance(stored, list):
        return [decode(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if len(stored) == 1 and (tag := next(iter(stored))) in _DECODERS:
        return _DECODERS[tag](decode(stored[tag]))
    return {key: decode(item) for key, item in stored.items()}


def to_text(stored: Any) -> str:
    return json.dumps(stored, ensure_ascii=False, separators=(",", ":"))


class _Encoder:
    def __init__(self, takes_subclasses: bool) -> None:
        self._takes_subclasses = takes_subclasses

    def encode(self, value: Any, depth: int) -> Any:
        """`depth` counts the objects and arrays around the value in its stored form."""
        if value is None or isinstance(value, bool):
            return value
        if type(value) not in _TYPES:
            value = self._as_base_type(value)
        if isinstance(value, str):
            return value if is_well_formed(value) else {"a2ad/str": value.encode("unicode_escape").decode()}
        if isinstance(value, int):
            return value if -(2**63) <= value < 2**64 else {"a2ad/int": hex(value)}
        if isinstance(value, float):
            return value if math.isfinite(value) else {"a2ad/float": repr(value)}
        if isinstance(value, list):
            return self._items(value, _deeper(depth, 1))
        if isinstance(value, tuple):
            return {"a2ad/tuple": self._items(value, _deeper(depth, 2))}
        if all(type(key) is str and is_well_formed(key) and key not in _DECODERS for key in value):
            return self._object(value, _deeper(depth, 1))
        return {"a2ad/dict": self._pairs(value, _deeper(depth, 3))}

    def _as_base_type(self, value: Any) -> Any:
        kind = type(value).__name__
        base = next((base for base in _TYPES if isinstance(value, base)), None)
        if base is None:
            allowed = "dicts, lists, tuples, strings, numbers, booleans and None"
            raise Refused(TypeError, f"has the type {kind}, but only {allowed} can be stored")
        if not self._takes_subclasses:
            problem = f"has the type {kind}, but would come back as a plain {base.__name__}: convert it first"
            raise Refused(TypeError, problem)
        # Calling `str` on a member of an enum would give its name, and not its value.
        return str.__str__(value) if base is str else base(value)

    def _entry(self, key: Any, value: Any, depth: int) -> Any:
        try:
            return self.encode(value, depth)
        except Refused as refused:
            raise refused.within(key) from None

    def _items(self, items: list[Any] | tuple[Any, ...], depth: int) -> list[Any]:
        return [self._entry(index, item, depth) for index, item in enumerate(items)]

    def _pairs(self, entries: dict[Any, Any], depth: int) -> list[list[Any]]:
        return [[self._entry(key, key, depth), self._entry(key, value, depth)] for key, value in entries.items()]

    def _object(self, entries: dict[str, Any], depth: int) -> dict[str, Any]:
        return {key: self._entry(key, value, depth) for key, value in entries.items()}


def _deeper(depth: int, levels: int) -> int:
    if depth + levels > _MAX_DEPTH:
        raise Refused(ValueError, "is nested too deeply, or holds itself: flatten it")
    return depth + levels
