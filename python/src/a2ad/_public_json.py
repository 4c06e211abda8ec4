"""Checks the JSON that goes to clients and to other agents: data, metadata and messages.

A2A carries it in protobuf's `Struct`, where every number is a double and every key is a string.
"""

import json
import math
from decimal import Decimal
from typing import Any

from ._text import well_formed

# The server refuses data that is nested more deeply.
MAX_DEPTH = 28


class Refused(Exception):
    """Says what is wrong with a value. Each container around that value adds its key while this is raised."""

    def __init__(self, kind: type[Exception], problem: str) -> None:
        self._kind = kind
        self._problem = problem
        self._path = ""

    def within(self, key: object) -> "Refused":
        self._path = f"[{key!r:.80}]{self._path}"
        return self

    def named(self, name: str) -> Exception:
        """Returns the error for the agent, which knows the outermost value by this name."""
        return self._kind(f"{name}{self._path} {self._problem}")


def checked(value: Any, name: str, envelope_depth: int = 0) -> Any:
    """Returns a copy that protobuf can hold, or raises an error that names the field which it cannot.

    `envelope_depth` counts the levels that lie around the free-form data, such as a message, its parts and one part.
    """
    try:
        return _copy(value, envelope_depth + MAX_DEPTH)
    except Refused as refused:
        raise refused.named(name) from None


def is_printed_whole(number: float) -> bool:
    """Says whether the server prints this double as an integer, with all of its digits."""
    return number.is_integer() and -(2**63) <= number < 2**64


def _copy(value: Any, levels_left: int) -> Any:
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, int) and not _reads_back(value):
        raise Refused(ValueError, "is an integer that would be rounded, as A2A's numbers are doubles: send a string")
    if isinstance(value, float) and not math.isfinite(value):
        raise Refused(ValueError, f"is {value}, which JSON has no number for: send a string or None")
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, dict | list | tuple):
        allowed = "dicts, lists, strings, numbers, booleans and None"
        raise Refused(TypeError, f"has the type {type(value).__name__}, but JSON has only {allowed}")
    if levels_left == 0:
        raise Refused(ValueError, f"is nested beyond {MAX_DEPTH} levels: flatten the data, or send it as text")

    copies = []
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        try:
            copies.append(_copy(item, levels_left - 1))
        except Refused as refused:
            raise refused.within(key) from None
    return _object(value, copies) if isinstance(value, dict) else copies


def _object(keys: dict[Any, Any], values: list[Any]) -> dict[str, Any]:
    """Turns each key into a string as `json.dumps` does, but never lets one key replace another."""
    entries: dict[str, Any] = {}
    for key, value in zip(keys, values, strict=True):
        if not isinstance(key, str | int | float | None):
            raise Refused(TypeError, f"has a key of the type {type(key).__name__}: use a str")
        name = well_formed(key) if isinstance(key, str) else json.dumps(key)
        if name in entries:
            raise Refused(ValueError, f"has two keys that both become {name!r} in JSON: rename one")
        entries[name] = value
    return entries


def _reads_back(integer: int) -> bool:
    try:
        double = float(integer)
    except OverflowError:
        return False
    # A larger double is printed with only as many digits as tell it from its neighbours.
    return double == integer and (is_printed_whole(double) or Decimal(repr(double)) == integer)
