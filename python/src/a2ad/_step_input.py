"""Shows a step's arguments to operators, as JSON of a bounded size."""

import math
import re
from enum import Enum
from pathlib import PurePath
from typing import Any

from ._callee import Callee
from ._digest import public_attributes, shape_of
from ._private_json import to_text
from ._records import declared_fields, fields_of, kind_of
from ._text import well_formed

# The server keeps 4 KiB.
_CHARACTERS = 3600
_MAX_DEPTH = 12
_CUT = "…"
_SECRET_NAME = re.compile("key|token|secret|passw|pwd|credential|auth|cookie", re.IGNORECASE)


def describe_input(callee: Callee) -> str:
    """Each argument gets an equal share of what is left, so that a long one does not hide the next."""
    names = dict(enumerate(callee.parameters))
    shown = {}
    left = _CHARACTERS
    for done, (key, value) in enumerate(callee.arguments.items()):
        if left <= 0:
            break
        share = left // min(len(callee.arguments) - done, 16)
        preview = _Preview(share)
        name = names.get(key, str(key)) if isinstance(key, int) else key
        shown[name] = preview.show(value, 0)
        left -= share - preview.left + len(name) + 4
    return well_formed(to_text(shown))


class _Preview:
    def __init__(self, characters: int) -> None:
        self.left = characters

    def show(self, value: Any, depth: int) -> Any:
        shape = shape_of(type(value))
        if shape == "scalar":
            return self._scalar(value)
        self.left -= 3
        if depth < _MAX_DEPTH and shape in ("sequence", "set"):
            items: list[Any] = []
            for item in value:
                if self.left <= 0:
                    return [*items, _CUT]
                items.append(self.show(item, depth + 1))
            return items
        if depth < _MAX_DEPTH and shape in ("mapping", "fields", "plain"):
            entries: dict[str, Any] = {}
            # A client or the environment may hold a secret that the agent never meant to pass.
            is_data = isinstance(value, dict) or kind_of(type(value)) is not None
            for key, item in (value if shape == "mapping" else _shown_fields(value)).items():
                if self.left <= 0:
                    return entries | {_CUT: _CUT}
                name = str(self.show(key, _MAX_DEPTH))
                is_hidden = not is_data and _SECRET_NAME.search(name)
                entries[name] = self._text("<hidden>") if is_hidden else self.show(item, depth + 1)
            return entries
        return self._text(f"<{type(value).__name__}>")

    def _scalar(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self._text(f"{type(value).__name__}.{value.name}")
        if isinstance(value, bytes):
            return self._text(f"<{len(value)} bytes>")
        if isinstance(value, int) and value.bit_length() > 256:
            return self._text(f"<{value.bit_length()} bits>")
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            self.left -= len(str(value)) + 1
            return value
        # A URL may hold a password.
        return self._text(f"<{type(value).__name__}>" if _has_password(value) else str(value))

    def _text(self, text: str) -> str:
        room = max(self.left, 16)
        self.left -= min(len(text), room) + 3
        return text if len(text) <= room else text[:room] + _CUT


def _has_password(value: Any) -> bool:
    return not isinstance(value, str | PurePath) and "@" in str(value)


def _shown_fields(value: Any) -> dict[str, Any]:
    """Leaves out the fields that the class keeps out of its `repr`."""
    if (kind := kind_of(type(value))) is None:
        return public_attributes(value)
    declared = declared_fields(type(value))
    fields = fields_of(value, kind)
    return {name: held for name, held in fields.items() if getattr(declared.get(name), "repr", True)}
