"""Encodes `turn.memory`, `turn.state` and the results of steps as JSON that reads back exactly.

The server keeps the text as it is written, so plain JSON needs nothing more. Any other value, and an integer of more
than 64 bits, becomes an object with one of the keys below. This is part of the stored format.
"""

import json
import math
from collections.abc import Callable
from typing import Any, Protocol

from ._public_json import Refused
from ._records import is_secret, kind_of, name_of, take_apart
from ._scalars import SCALARS
from ._text import is_well_formed

# An object with one of these as its only key stands for what the function makes of that key's value.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "a2ad/dict": dict,
    "a2ad/tuple": tuple,
    "a2ad/set": set,
    "a2ad/frozenset": frozenset,
    "a2ad/int": lambda digits: int(digits, 16),
    "a2ad/float": float,
    "a2ad/str": lambda escaped: escaped.encode().decode("unicode_escape"),
    **{tag: read for tag, _, read in SCALARS.values()},
}
# This key holds the name of one of the program's classes, and the content of a value of that class.
_OBJECT = "a2ad/object"
_TAGS = {*_DECODERS, _OBJECT}

# The server parses 127 levels, of which the checkpoint takes two, and the object around a scalar one more.
_MAX_DEPTH = 124
_JSON_TYPES = (str, int, float, dict, list, tuple)
_PLAIN_TYPES = frozenset({*_JSON_TYPES, set, frozenset})

to_text: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Classes(Protocol):
    """The program's own classes that a value may hold."""

    def has(self, cls: type) -> bool: ...

    def build(self, name: str, content: Any) -> Any: ...


def encode(value: Any, name: str, classes: Classes | None = None) -> Any:
    """Returns the value's stored form, or raises an error that names the part which cannot be stored.

    With no `classes`, an instance of a subclass such as `defaultdict` is refused, since it would come back as a plain
    value that behaves differently. With them it becomes that plain value: a client library's kind of dict is no reason
    to fail a step whose call was already made.
    """
    try:
        return _Encoder(classes).encode(value, 0)
    except Refused as refused:
        raise refused.named(name) from None


def decode(stored: Any, classes: Classes | None = None) -> Any:
    """Returns a new value that shares nothing with its stored form."""
    if isinstance(stored, list):
        return [decode(item, classes) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if len(stored) == 1:
        (tag,) = stored
        if tag in _DECODERS:
            return _DECODERS[tag](decode(stored[tag], classes))
        if tag == _OBJECT and classes:
            return classes.build(*decode(stored[tag], classes))
    return {key: decode(item, classes) for key, item in stored.items()}


class _Encoder:
    def __init__(self, classes: Classes | None) -> None:
        self._classes = classes

    def encode(self, value: Any, depth: int) -> Any:
        """`depth` counts the objects and arrays around the value in its stored form."""
        if value is None or value is True or value is False:
            return value
        cls = type(value)
        if cls not in _PLAIN_TYPES:
            return self._other(value, depth)
        if cls is str:
            return value if is_well_formed(value) else {"a2ad/str": value.encode("unicode_escape").decode()}
        if cls is int:
            return value if -(2**63) <= value < 2**64 else {"a2ad/int": hex(value)}
        if cls is float:
            return value if math.isfinite(value) else {"a2ad/float": repr(value)}
        if cls is list:
            return self._items(value, _deeper(depth, 1))
        if cls is tuple:
            return {"a2ad/tuple": self._items(value, _deeper(depth, 2))}
        if cls is not dict:
            # Equal sets must have equal texts, although their order differs between processes.
            return {f"a2ad/{cls.__name__}": sorted(self._items(value, _deeper(depth, 2)), key=to_text)}
        if all(type(key) is str and is_well_formed(key) and key not in _TAGS for key in value):
            return self._object(value, _deeper(depth, 1))
        return {"a2ad/dict": self._pairs(value, _deeper(depth, 3))}

    def _other(self, value: Any, depth: int) -> Any:
        cls: type = type(value)
        if cls in SCALARS:
            tag, store, _ = SCALARS[cls]
            return {tag: self.encode(store(value), _deeper(depth, 1))}
        kind = kind_of(cls)
        if kind and self._classes and self._classes.has(cls):
            return {_OBJECT: [name_of(cls), self.encode(take_apart(value, kind), _deeper(depth, 2))]}
        base = next((base for base in _JSON_TYPES if isinstance(value, base)), None)
        if base and self._classes:
            # Calling `str` on a member of an enum would give its name, and not its value.
            return self.encode(str.__str__(value) if base is str else base(value), depth)
        raise Refused(TypeError, f"has the type {cls.__name__}, {self._problem(cls, base)}")

    def _problem(self, cls: type, base: type | None) -> str:
        if base:
            return f"but would come back as a plain {base.__name__}: convert it first"
        if is_secret(cls):
            return "which would be stored in the clear: keep the secret elsewhere, and return its name"
        if not self._classes:
            return "which cannot be stored: convert it to dicts, lists, strings and numbers"
        if kind_of(cls):
            return f"which the function's return annotation does not name: annotate it, as in `-> {cls.__name__}`"
        return "which cannot be stored: return plain values, or a dataclass or a Pydantic model that is annotated"

    def _entry(self, key: Any, value: Any, depth: int) -> Any:
        try:
            return self.encode(value, depth)
        except Refused as refused:
            raise refused.within(key) from None

    def _items(self, items: Any, depth: int) -> list[Any]:
        return [self._entry(index, item, depth) for index, item in enumerate(items)]

    def _pairs(self, entries: dict[Any, Any], depth: int) -> list[list[Any]]:
        return [[self._entry(key, key, depth), self._entry(key, value, depth)] for key, value in entries.items()]

    def _object(self, entries: dict[str, Any], depth: int) -> dict[str, Any]:
        return {key: self._entry(key, value, depth) for key, value in entries.items()}


def _deeper(depth: int, levels: int) -> int:
    if depth + levels > _MAX_DEPTH:
        raise Refused(ValueError, "is nested too deeply, or holds itself: flatten it")
    return depth + levels
