"""Merges the memory of overlapping turns in `a2ad.testing`, as the server does."""

import json
from typing import Any

from ._private_json import to_text

_ABSENT = object()


def merged(began: str, stored: str, saved: str) -> str:
    """Adds a turn's changes, from `began` to `saved`, to what other turns have `stored` meanwhile."""
    if stored == began:
        return saved
    return to_text(_merge(json.loads(began or "{}"), json.loads(stored), json.loads(saved), "turn.memory"))


def _merge(began: Any, stored: Any, saved: Any, place: str) -> Any:
    """Two equal changes are a conflict too, since each turn may have counted or spent something."""
    if _is_same(began, saved):
        return stored
    if _is_same(began, stored):
        return saved
    if _is_plain_dict(stored) and _is_plain_dict(saved) and (began is _ABSENT or _is_plain_dict(began)):
        sides = ({} if began is _ABSENT else began, stored, saved)
        values = {key: _merge(*_under(key, sides), place=f"{place}[{key!r}]") for key in stored | saved | sides[0]}
        return {key: value for key, value in values.items() if value is not _ABSENT}
    items = [] if began is _ABSENT else began
    if isinstance(items, list) and _extends(stored, items) and _extends(saved, items):
        return stored + saved[len(items) :]
    raise RuntimeError(f"this turn and another both changed {place}: give each a key of its own")


def _under(key: str, sides: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    began, stored, saved = (side.get(key, _ABSENT) for side in sides)
    return began, stored, saved


def _is_same(one: Any, other: Any) -> bool:
    """This compares texts, since 1, 1.0 and True are equal in Python."""
    return one is other or (one is not _ABSENT and other is not _ABSENT and to_text(one) == to_text(other))


def _is_plain_dict(value: Any) -> bool:
    return isinstance(value, dict) and not (len(value) == 1 and next(iter(value)).startswith("a2ad/"))


def _extends(value: Any, items: list[Any]) -> bool:
    return isinstance(value, list) and _is_same(value[: len(items)], items)
