"""Takes the program's own kinds of value apart and puts them together: dataclasses, Pydantic models and the like.

No constructor or validator runs, since one could change the value a second time. Pydantic and attrs are recognized by
their attributes, and are never imported.
"""

import contextlib
import dataclasses
import inspect
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from enum import Enum
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Kind = Literal["enum", "model", "record", "named tuple", "mapping", "text"]

# The values of these modules' classes are made from their text.
_TEXT_MODULES = ("ipaddress", "fractions", "pydantic.networks")
_MODEL_SLOTS = {"a2ad/extra": "__pydantic_extra__", "a2ad/private": "__pydantic_private__"}
_UNSET = "a2ad/unset"
_CACHED_HASH = "_attrs_cached_hash"


def for_each_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches what a function says of a class."""
    return lru_cache(maxsize=1024)(function)


@for_each_class
def kind_of(cls: type) -> Kind | None:
    """Returns None for a class whose values cannot be taken apart."""
    if issubclass(cls, Enum):
        return "enum"
    if hasattr(cls, "__pydantic_fields_set__"):
        return "model"
    if issubclass(cls, tuple):
        return "named tuple" if hasattr(cls, "_fields") else None
    if cls in (Counter, OrderedDict):
        return "mapping"
    if cls.__module__ in _TEXT_MODULES or (cls.__module__.startswith("pydantic_core") and cls.__name__.endswith("Url")):
        return "text"
    has_fields = dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")
    # A built-in base, such as `list`, holds content that is in no field.
    has_builtin_base = any(base.__module__ == "builtins" for base in cls.__mro__[:-1])
    return "record" if has_fields and not has_builtin_base else None


@for_each_class
def is_frozen(cls: type) -> bool:
    """Says whether the class is a dataclass, an attrs class or a model whose fields cannot be assigned."""
    if kind_of(cls) == "model":
        return bool(getattr(cls, "model_config", {}).get("frozen"))
    is_frozen_attrs = getattr(cls.__setattr__, "__name__", "") == "_frozen_setattrs"
    is_frozen_dataclass = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    return kind_of(cls) == "record" and (is_frozen_attrs or is_frozen_dataclass)


def is_secret(cls: type) -> bool:
    return hasattr(cls, "get_secret_value")


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def imported_class(name: str) -> type | None:
    """Finds a class among the modules that the program has imported. It never imports one."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


@for_each_class
def slots_of(cls: type) -> tuple[str, ...]:
    members = ((name, member) for base in cls.__mro__ for name, member in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType) and name[:2] != "__")


@for_each_class
def _caches_of(cls: type) -> set[str]:
    names = {name for base in cls.__mro__ for name, member in vars(base).items() if isinstance(member, cached_property)}
    # These are where `typing` and attrs keep notes of their own.
    return names | {"__orig_class__", _CACHED_HASH}


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns what an object holds, without running any of its properties."""
    cls: type = type(value)
    found = dict(getattr(value, "__dict__", ()))
    for name in slots_of(cls):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    for name in _caches_of(cls):
        found.pop(name, None)
    return found


def fields_of(value: Any, kind: Kind) -> dict[str, Any]:
    """Returns the declared fields of a model, a record or a named tuple."""
    if kind == "named tuple":
        return dict(zip(value._fields, value, strict=False))
    held = attributes_of(value)
    fields = {name: held[name] for name in declared_fields(type(value)) if name in held}
    return fields | (value.__pydantic_extra__ or {}) if kind == "model" else fields


def declared_fields(cls: Any) -> dict[str, Any]:
    """Returns each field's description, as the class's library gives it."""
    if dataclasses.is_dataclass(cls):
        return {field.name: field for field in dataclasses.fields(cls)}
    if hasattr(cls, "__attrs_attrs__"):
        return {field.name: field for field in cls.__attrs_attrs__}
    return dict(getattr(cls, "model_fields", ()))


def take_apart(value: Any, kind: Kind) -> Any:
    if kind == "enum":
        return value.value
    if kind == "text":
        return str(value)
    if kind == "mapping":
        return dict(value)
    if kind == "named tuple":
        return fields_of(value, kind)
    content = attributes_of(value)
    if kind == "model":
        content |= {key: held for key, slot in _MODEL_SLOTS.items() if (held := getattr(value, slot, None)) is not None}
        if unset := [name for name in declared_fields(type(value)) if name not in value.__pydantic_fields_set__]:
            content[_UNSET] = unset
    return content


def put_together(cls: Any, content: Any) -> Any:
    """A field that the class has gained since the value was stored gets its default."""
    kind = kind_of(cls)
    if kind in ("enum", "text", "mapping"):
        return cls(content)
    if kind == "named tuple":
        content = cls._field_defaults | content
        return tuple.__new__(cls, [content[name] for name in cls._fields])
    value = object.__new__(cls)
    fields = declared_fields(cls)
    if kind == "model":
        for key, slot in _MODEL_SLOTS.items():
            object.__setattr__(value, slot, content.pop(key, None))
        given = {*(fields.keys() & content.keys()), *(value.__pydantic_extra__ or ())}
        object.__setattr__(value, "__pydantic_fields_set__", given - set(content.pop(_UNSET, ())))
    for name, field in fields.items():
        if name not in content and getattr(field, "init", True) is not False:
            content[name] = _default_of(name, field)
    if inspect.isfunction(cls.__hash__) and _CACHED_HASH in cls.__hash__.__code__.co_names:
        content[_CACHED_HASH] = None
    for name, held in content.items():
        if name in slots_of(cls):
            object.__setattr__(value, name, held)
        else:
            vars(value)[name] = held
    return value


def _default_of(name: str, field: Any) -> Any:
    if isinstance(field, dataclasses.Field):
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        if field.default is not dataclasses.MISSING:
            return field.default
    elif hasattr(field, "is_required"):
        if not field.is_required():
            return field.get_default(call_default_factory=True)
    elif field.default is not sys.modules["attr"].NOTHING:
        return field.default.factory() if hasattr(field.default, "factory") else field.default
    raise ValueError(f"it has no value for the field {name!r}, which has no default")
