"""Finds out before an agent's first turn whether it uses `turn.memory`, so that the server can order its turns."""

import contextlib
import dis
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property, partial, partialmethod, singledispatchmethod
from itertools import islice, pairwise
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any

from ._digest import is_library
from ._records import attributes_of

_MOST_VALUES = 50_000
_MOST_ITEMS = 1000
_ATTRIBUTE_OPERATIONS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_DATA = (str, bytes, int, float, NoneType)
_CODE = (FunctionType, MethodType, partial, type)


def uses_memory(agent: object) -> bool:
    """Says whether any of the program's own code that the agent can reach has the attribute `memory`.

    It calls none of that code. A use that it misses is reported by the first turn that gets there.
    """
    queue = deque([agent])
    # This keeps the objects, as it goes by their ids.
    seen = {id(agent): agent}
    for _ in range(_MOST_VALUES):
        if not queue:
            break
        value = queue.popleft()
        if type(value) is FunctionType and _is_own(value) and any(map(_has_memory, _with_inner(value.__code__))):
            return True
        # An object that cannot be looked into, such as a lazy proxy, must not keep the worker from starting.
        with contextlib.suppress(Exception):
            for held in _reached_from(value):
                if id(held) in seen or issubclass(type(held), _DATA):
                    continue
                seen[id(held)] = held
                # Code comes first, so that a large table of data cannot use up the search.
                if issubclass(type(held), _CODE):
                    queue.appendleft(held)
                else:
                    queue.append(held)
    return False


def _is_own(function: FunctionType) -> bool:
    """A decorator's wrapper takes `__module__` from what it wraps, but keeps its own globals."""
    return not is_library(str(function.__globals__.get("__name__")))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _has_memory(code: CodeType) -> bool:
    """`self.memory` does not count, since `self` is never the turn."""
    if "memory" not in code.co_names:
        return False
    return any(
        each.opname in _ATTRIBUTE_OPERATIONS and each.argval == "memory" and not _loads_self(before)
        for before, each in pairwise(dis.get_instructions(code))
    )


def _loads_self(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and instruction.argval == "self"


def _reached_from(value: Any) -> Iterable[Any]:
    cls: type = type(value)
    if cls is FunctionType:
        return _reached_from_function(value)
    if cls is MethodType:
        return [value.__func__, value.__self__]
    if issubclass(cls, partial | partialmethod):
        return [value.func, *value.args, *value.keywords.values()]
    if issubclass(cls, staticmethod | classmethod):
        return [value.__func__]
    if issubclass(cls, property):
        return [value.fget, value.fset]
    if issubclass(cls, cached_property | singledispatchmethod | SimpleNamespace):
        return list(vars(value).values())
    if issubclass(cls, type):
        own = [base for base in value.__mro__ if not is_library(str(base.__module__))]
        return [member for base in own for member in vars(base).values()]
    if not is_library(str(cls.__module__)):
        return [cls, *attributes_of(value).values(), *_items_of(value)]
    # A library's decorator may return an object, as `functools.cache` does.
    return [inspect.getattr_static(value, "__wrapped__", None), *_items_of(value)]


def _items_of(value: Any) -> list[Any]:
    """Returns what a built-in container holds, which may be a table of handlers."""
    if type(value) is MappingProxyType:
        return list(islice(value.values(), _MOST_ITEMS))
    if issubclass(type(value), dict):
        return list(islice(dict.values(value), _MOST_ITEMS))
    for container in (list, tuple, set, frozenset):
        if issubclass(type(value), container):
            return list(islice(container.__iter__(value), _MOST_ITEMS))
    return []


def _reached_from_function(function: FunctionType) -> list[Any]:
    """Of a library's function, only what it wraps is followed."""
    held = [*vars(function).values(), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        # A variable that has no value yet raises.
        with contextlib.suppress(ValueError):
            held.append(cell.cell_contents)
    if not _is_own(function):
        return held
    names = {name for code in _with_inner(function.__code__) for name in code.co_names}
    held += [value for name, value in function.__globals__.items() if name in names or "globals" in names]
    # The function may import a module itself, by its full name or from its own package.
    package = function.__globals__.get("__package__")
    held += [sys.modules.get(module) for name in names for module in (name, f"{package}.{name}")]
    return _with_members(held, names)


def _with_members(values: list[Any], names: set[str]) -> list[Any]:
    """Replaces each of the program's modules by those of its members that have one of these names."""
    found = []
    opened = set()
    while values:
        value = values.pop()
        if not issubclass(type(value), ModuleType):
            found.append(value)
        elif id(value) not in opened:
            opened.add(id(value))
            # Asking a lazy module for an attribute would load it.
            members = object.__getattribute__(value, "__dict__")
            if not is_library(str(members.get("__name__"))):
                values += [members[name] for name in names if name in members]
    return found
