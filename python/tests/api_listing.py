"""Lists a module's public API, one item on each line, in a form that is the same in every version of Python."""

import dataclasses
import inspect
import typing
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin


def list_module(module):
    for name in sorted(module.__all__):
        item = getattr(module, name)
        yield from (list_class if inspect.isclass(item) else list_member)(f"{module.__name__}.{name}", item)


def list_class(path, cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    frozen = bool(fields) and cls.__dataclass_params__.frozen
    yield f"{'frozen ' * frozen}{'dataclass' if fields else 'class'} {path}"
    # The other constructors take private values, so only the package can call them.
    if fields and all(is_public(field.name) for field in fields):
        yield f"def {path}{signature_of(cls.__init__)}"
    field_types = {field.name: field.type for field in fields}
    # What a class inherits from a built-in one differs between versions of Python.
    inherited = {name for base in (Exception, dict) if issubclass(cls, base) for name in dir(base)}
    for name in sorted(filter(is_public, {*dir(cls), *field_types} - inherited)):
        if name in field_types:
            yield f"field {path}.{name}: {type_text(field_types[name])}"
        else:
            yield from list_member(f"{path}.{name}", inspect.getattr_static(cls, name))


def list_member(path, member):
    if isinstance(member, property | cached_property):
        getter = member.fget if isinstance(member, property) else member.func
        yield f"property {path}: {type_text(inspect.signature(getter).return_annotation)}"
        if getattr(member, "fset", None):
            yield f"setter {path}"
    elif callable(member):
        # A plain function that returns a coroutine shows that by its overloads.
        forms = [inspect.unwrap(member), *(typing.get_overloads(member) if inspect.isfunction(member) else ())]
        is_async = any(map(inspect.iscoroutinefunction, forms))
        yield f"{'async ' * is_async}def {path}{signature_of(member)}"
    else:
        yield f"value {path}: {type(member).__name__}"


def is_public(name):
    return not name.startswith("_")


class Verbatim(str):
    """A signature prints an annotation's `repr`, which for this has no quotes."""

    __repr__ = str.__str__


def signature_of(function):
    def spelled(annotation):
        return annotation if annotation is inspect.Signature.empty else Verbatim(type_text(annotation))

    signature = inspect.signature(function)
    parameters = [each.replace(annotation=spelled(each.annotation)) for each in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=spelled(signature.return_annotation)))


def type_text(annotation):
    """Spells a type with its aliases expanded, and without the modules that define its parts."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " | ".join(sorted(map(type_text, arguments), key=lambda text: (text == "None", text)))
    if origin is Literal:
        return f"Literal[{', '.join(sorted(map(repr, arguments)))}]"
    if origin:
        return origin.__name__ + type_text(list(arguments))
    if isinstance(annotation, list):
        return f"[{', '.join(map(type_text, annotation))}]"
    return {None: "None", NoneType: "None", ...: "...", Any: "Any"}.get(annotation) or annotation.__name__
