"""Hashes values by what they hold, in a way that is the same in every process."""

import argparse
import array
import hashlib
import inspect
import sys
import sysconfig
from collections import UserString
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any, Literal
from uuid import UUID

from ._callee import Callee
from ._records import attributes_of, fields_of, for_each_class, is_frozen, is_secret, kind_of

Shape = Literal["scalar", "secret", "buffer", "sequence", "set", "mapping", "fields", "function", "plain", "opaque"]

_SCALARS = (str, int, float, NoneType, bytes, complex, range, Decimal, date, time, timedelta, UUID, PurePath, Enum)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_MAX_DEPTH = 100
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

# An outline looks at about this many values, at this many of one container, and at this much text for each value.
_OUTLINE_VALUES = 2048
_OUTLINE_ITEMS = 128
_OUTLINE_CHARACTERS = 128
_OUTLINE_DEPTH = 8

# These packages hold agents, and so are no libraries even where they are installed like one.
_own_packages: set[str] = set()


def note_own_package(agent: object) -> None:
    while isinstance(agent, partial):
        agent = agent.func
    package = str(getattr(agent, "__module__", "")).partition(".")[0]
    if package not in _own_packages:
        _own_packages.add(package)
        shape_of.cache_clear()  # type: ignore[attr-defined]


@for_each_class
def shape_of(cls: type) -> Shape:
    """A plain object is one of the program's own classes. An opaque one is a library's, such as a client."""
    kind = kind_of(cls)
    if issubclass(cls, (*_SCALARS, UserString, type)) or kind == "text":
        return "scalar"
    if is_secret(cls):
        return "secret"
    if kind in ("model", "record") or issubclass(cls, _NAMESPACES):
        return "fields"
    if issubclass(cls, bytearray | memoryview | array.array) or hasattr(cls, "__array_interface__"):
        return "buffer"
    if hasattr(cls, "SerializeToString"):
        return "buffer"
    if issubclass(cls, Mapping):
        return "mapping"
    if issubclass(cls, Sequence | type({}.values())):
        return "sequence"
    if issubclass(cls, set | frozenset | type({}.keys()) | type({}.items())):
        return "set"
    if issubclass(cls, FunctionType | MethodType | partial):
        return "function"
    if not is_library(cls.__module__):
        return "plain"
    return "scalar" if _is_value(cls) else "opaque"


def _is_value(cls: type) -> bool:
    """A class that defines all of these, as `httpx.URL` does, has fixed values that their text shows."""
    return all(type(inspect.getattr_static(cls, name)) is FunctionType for name in ("__eq__", "__hash__", "__str__"))


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package == __package__ or package in sys.builtin_module_names:
        return True
    if package == "__main__" or package in _own_packages:
        return False
    file = str(getattr(sys.modules.get(package), "__file__", None) or getattr(sys.modules.get(module), "__file__", ""))
    return file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file


def is_immutable(value: Any, depth: int = 0) -> bool:
    if is_frozen(type(value)):
        value = tuple(_fields(value).values())
    if isinstance(value, tuple | frozenset):
        return depth < _OUTLINE_DEPTH and all(is_immutable(item, depth + 1) for item in value)
    return shape_of(type(value)) == "scalar" and not isinstance(value, type)


def public_attributes(value: Any) -> dict[str, Any]:
    return {name: held for name, held in attributes_of(value).items() if not str(name).startswith("_")}


def _hash(label: bytes, pieces: Iterable[bytes]) -> bytes:
    return hashlib.sha256(label + b"".join(pieces)).digest()


def _scalar(value: Any, task_ids: Sequence[str] = ()) -> bytes:
    """The ids of the task and of those that it retries all count as the same text."""
    if isinstance(value, Enum):
        text = f"e{type(value).__name__}.{value.name or value.value}"
    elif isinstance(value, str):
        text = "s" + str.__str__(value)
    elif isinstance(value, bytes):
        return _hash(b"b", [value])
    elif isinstance(value, int) and not isinstance(value, bool):
        text = hex(value)
    elif isinstance(value, type):
        text = f"c{value.__name__}"
    else:
        text = f"o{type(value).__name__}:{value}"
    for task_id in task_ids:
        text = text.replace(task_id, "{task}")
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _buffer(value: Any) -> bytes:
    if hasattr(value, "SerializeToString"):
        return _hash(b"p", [value.SerializePartialToString(deterministic=True)])
    if getattr(getattr(value, "dtype", None), "hasobject", False):
        # Such an array's bytes are addresses.
        return Digester().digest(value.tolist())
    content = bytes(value) if isinstance(value, bytearray) else value.tobytes()
    return _hash(b"b", [content, str(getattr(value, "shape", "")).encode()])


class Digester:
    """Hashes all of a value. Functions count by their names, and plain and opaque objects by their types."""

    def __init__(self, task_ids: Sequence[str] = ()) -> None:
        self._task_ids = task_ids
        # This counts the functions and plain objects met, since the hash leaves out what they hold.
        self.passed_over = 0
        self.opaque: list[Any] = []
        # Each container is kept beside its hash, so that its id is not used again.
        self._known: dict[int, tuple[Any, bytes]] = {}

    def digest(self, value: Any, depth: int = 0) -> bytes:
        shape = shape_of(type(value))
        if shape == "scalar":
            return _scalar(value, self._task_ids)
        if shape == "buffer":
            return _buffer(value)
        if shape in ("function", "plain", "opaque") or depth > _MAX_DEPTH:
            if shape == "opaque":
                self.opaque.append(value)
            else:
                self.passed_over += 1
            return _scalar(Callee(value, (), {}).name if shape == "function" else type(value))
        if id(value) not in self._known:
            # This stands for the container wherever it holds itself.
            self._known[id(value)] = (value, _scalar("cycle"))
            self._known[id(value)] = (value, self._container(value, shape, depth + 1))
        return self._known[id(value)][1]

    def _container(self, value: Any, shape: Shape, depth: int) -> bytes:
        if shape == "secret":
            return self.digest(value.get_secret_value(), depth)
        if shape == "sequence":
            return _hash(b"[", [self.digest(item, depth) for item in list(value)])
        if shape == "set":
            return _hash(b"<", sorted([self.digest(item, depth) for item in list(value)]))
        entries = list((value if shape == "mapping" else _fields(value)).items())
        pairs = sorted([self.digest(key, depth) + self.digest(item, depth) for key, item in entries])
        return _hash(b"{" if shape == "mapping" else _scalar(type(value)), pairs)


def _fields(value: Any) -> dict[str, Any]:
    kind = kind_of(type(value))
    return fields_of(value, kind) if kind else attributes_of(value)


def parts_of(value: Any) -> dict[str, Any] | None:
    """Returns what an object or a function holds, or None for any other value."""
    shape = shape_of(type(value))
    if shape == "fields":
        return _fields(value)
    if shape == "plain":
        return public_attributes(value)
    if shape != "function":
        return None
    callee = Callee(value, (), {})
    arguments = {f"({key})": held for key, held in callee.arguments.items()}
    return {"(name)": callee.name, "(self)": callee.owner} | arguments | callee.defaults() | callee.closure()


def outline(value: Any, task_ids: Sequence[str], budget: int = _OUTLINE_VALUES, depth: int = 0) -> bytes:
    """Hashes a value at a bounded cost, and looks into plain objects too. Its items share a container's budget."""
    shape = shape_of(type(value))
    if shape == "secret":
        return outline(value.get_secret_value(), task_ids, budget, depth)
    if shape == "scalar":
        half = max(budget, 1) * _OUTLINE_CHARACTERS
        if isinstance(value, str | bytes) and len(value) > 2 * half:
            return _hash(b"~", [_scalar(each, task_ids) for each in (len(value), value[:half], value[-half:])])
        return _scalar(value, task_ids)
    if shape == "opaque" or budget < 1 or depth > _OUTLINE_DEPTH:
        return _scalar(type(value))
    if shape == "buffer":
        size = len(value) if isinstance(value, bytearray) else getattr(value, "nbytes", 0)
        return _buffer(value) if size <= budget * _OUTLINE_CHARACTERS else _scalar(size)
    parts = parts_of(value)
    held = value if parts is None else parts
    if shape == "set" and len(held) > _OUTLINE_ITEMS:
        # Which members come first differs between processes.
        return _scalar(len(held))
    if shape in ("sequence", "set"):
        items = list(islice(held, _OUTLINE_ITEMS))
    else:
        items = [each for pair in list(islice(held.items(), _OUTLINE_ITEMS)) for each in pair]
    share = budget // max(min(len(held), _OUTLINE_ITEMS), 1)
    pieces = [outline(item, task_ids, share, depth + 1) for item in items]
    if shape not in ("sequence", "set"):
        pieces = [key + item for key, item in zip(pieces[::2], pieces[1::2], strict=True)]
    return _hash(_scalar(len(held)), pieces if shape == "sequence" else sorted(pieces))
