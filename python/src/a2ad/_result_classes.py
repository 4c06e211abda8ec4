"""Finds the classes that a step's result may hold, by its function's return annotation.

A value is stored by what it is, and never converted to what the annotation says. So a wrong annotation changes nothing.
The annotation only shows that a rerun, which does not make the call, will have those classes at hand.
"""

import collections.abc
import dataclasses
import inspect
import sys
import typing
from collections import ChainMap
from collections.abc import MutableMapping
from pathlib import PurePath
from types import FunctionType, NoneType, UnionType
from typing import Annotated, Any, ClassVar, ForwardRef, Literal, Union, get_args, get_origin
from weakref import WeakKeyDictionary

from ._callee import Callee
from ._records import declared_fields, imported_class, is_secret, kind_of, name_of, put_together
from ._scalars import SCALARS

_STORABLE = (str, int, float, dict, list, tuple, set, frozenset, NoneType, PurePath, *SCALARS)
# The classes of these modules describe values of other classes.
_DESCRIBING_MODULES = ("typing", "typing_extensions", "collections.abc", "numbers", "pydantic.types")


class ResultClasses:
    def __init__(self) -> None:
        self.named: dict[str, type] = {}
        # This is a class in the annotation whose values cannot be stored.
        self.unstorable: type | None = None

    def has(self, cls: type) -> bool:
        name = name_of(cls)
        if self.named.get(name) is cls:
            return True
        return imported_class(name) is cls and any(base in self.named.values() for base in cls.__mro__)

    def build(self, name: str, content: Any) -> Any:
        cls = self.named.get(name) or self._moved(name) or imported_class(name)
        if cls is None or not kind_of(cls):
            raise ValueError(f"the class {name} is gone: import it, or name it in the function's return annotation")
        return put_together(cls, content)

    def _moved(self, name: str) -> type | None:
        """Finds a class that a deploy has moved to another module."""
        if imported_class(name):
            return None
        short_name = name.rpartition(":")[2].rpartition(".")[2]
        found = [cls for cls in self.named.values() if cls.__name__ == short_name]
        return found[0] if len(found) == 1 else None


class ImportedClasses:
    """For values that have no annotation. One whose class is not at hand is read as its plain content."""

    def has(self, cls: type) -> bool:
        return True

    def build(self, name: str, content: Any) -> Any:
        cls = imported_class(name)
        return put_together(cls, content) if cls and kind_of(cls) else content


_NO_CLASSES = ResultClasses()
_by_function: WeakKeyDictionary[FunctionType, ResultClasses] = WeakKeyDictionary()


def result_classes(callee: Callee) -> ResultClasses:
    function = callee.function
    # A generic function may be told the class of its result, as in `parse(text, Receipt)`.
    given = [each for each in (callee.cls, callee.owner, *callee.arguments.values()) if _is_storable_class(each)]
    if callee.cls or not function or "return" not in _annotations_of(function):
        return _read(None, {}, given) if given else _NO_CLASSES
    if not given and (known := _by_function.get(function)):
        return known
    scope = ChainMap(callee.closure(), function.__globals__)
    classes = _read(_annotations_of(function)["return"], scope, given)
    if not given:
        _by_function[function] = classes
    return classes


def _is_storable_class(value: object) -> bool:
    return isinstance(value, type) and get_origin(value) is None and kind_of(value) is not None


def _annotations_of(owner: Any) -> dict[str, Any]:
    try:
        return inspect.get_annotations(owner) if isinstance(owner, type) else owner.__annotations__
    except NameError:
        # Since Python 3.14 they are evaluated here, and may name what only a type checker imports.
        return {}


def _read(annotation: Any, scope: MutableMapping[str, Any], given: list[Any]) -> ResultClasses:
    classes = ResultClasses()
    reader = _Reader(classes.named, scope)
    classes.unstorable = reader.read(annotation, scope)
    for cls in given:
        reader.read(cls, scope)
    return classes


class _Reader:
    def __init__(self, named: dict[str, type], function_scope: MutableMapping[str, Any]) -> None:
        self._named = named
        self._function_scope = function_scope
        # This holds what has been found for each class, alias and string, since they may refer to themselves.
        self._seen: dict[Any, type | None] = {}
        # This keeps alive whatever is known there by its id.
        self._kept: list[Any] = []

    def read(self, annotation: Any, scope: MutableMapping[str, Any]) -> type | None:
        """Notes the classes in an annotation. Returns one that shows that the value cannot be stored."""
        origin = get_origin(annotation)
        arguments = get_args(annotation)
        if origin in (Literal, Annotated):
            inner = [type(each) for each in arguments] if origin is Literal else arguments[:1]
            return self._first(inner, scope)
        if origin in (Union, UnionType):
            found = [self.read(each, scope) for each in arguments if each is not NoneType]
            return found[0] if all(found) else None
        if origin in (collections.abc.Awaitable, collections.abc.Coroutine):
            return self._first(arguments[-1:], scope)
        if origin is ClassVar or isinstance(annotation, dataclasses.InitVar):
            return None
        if origin:
            return self._first([origin, *arguments], scope)
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__forward_arg__
        key = (annotation, id(scope)) if isinstance(annotation, str) else id(annotation)
        if key not in self._seen:
            self._kept += [annotation, scope]
            self._seen[key] = None
            self._seen[key] = self._read_name(annotation, scope)
        return self._seen[key]

    def _first(self, annotations: Any, scope: MutableMapping[str, Any]) -> type | None:
        return next(filter(None, [self.read(each, scope) for each in annotations]), None)

    def _read_name(self, annotation: Any, scope: MutableMapping[str, Any]) -> type | None:
        if isinstance(annotation, type):
            return self._read_class(annotation)
        try:
            if isinstance(annotation, str):
                meaning = eval(annotation, {}, scope)
            elif isinstance(annotation, typing.TypeVar):
                meaning = annotation.__bound__
            else:
                # A `NewType` has the first of these, and an alias from a `type` statement the second.
                meaning = getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None)
        except Exception:
            # It may name what only a type checker imports. Then it says nothing.
            return None
        return None if meaning is None else self.read(meaning, scope)

    def _read_class(self, cls: type) -> type | None:
        kind = kind_of(cls)
        is_typed_dict = issubclass(cls, dict) and hasattr(cls, "__total__")
        if kind:
            self._named.setdefault(name_of(cls), cls)
        if kind in ("model", "record", "named tuple") or is_typed_dict:
            return self._read_fields(cls)
        if is_secret(cls):
            return cls
        if kind or issubclass(cls, _STORABLE) or cls is object or cls.__module__ in _DESCRIBING_MODULES:
            return None
        if getattr(cls, "_is_protocol", False) or issubclass(cls, collections.abc.Awaitable):
            return None
        if inspect.isabstract(cls) or any(kind_of(each) for each in type.__subclasses__(cls)):
            # Its subclasses may be storable.
            self._named.setdefault(name_of(cls), cls)
            return None
        return cls

    def _read_fields(self, cls: type) -> type | None:
        found = []
        is_model = kind_of(cls) == "model"
        resolved = {name: field.annotation for name, field in declared_fields(cls).items()} if is_model else {}
        overridden: set[str] = set()
        for base in cls.__mro__:
            if base.__module__.startswith("pydantic."):
                continue
            module = getattr(sys.modules.get(base.__module__), "__dict__", {})
            scope = ChainMap({base.__name__: base}, module, dict(vars(base)), self._function_scope)
            for name, annotation in _annotations_of(base).items():
                if name not in overridden and not name.startswith("__") and name != "model_config":
                    overridden.add(name)
                    found.append(self.read(resolved.pop(name, annotation), scope))
        found.append(self._first(resolved.values(), self._function_scope))
        return next(filter(None, found), None)
