"""Stores a step's error, and makes it again for a rerun, so that the same `except` clause catches it."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any, cast

from ._attempt import GROUP
from ._http_errors import StoredResponse, describe_response, is_http_error, missing, restore_response
from ._private_json import decode, encode, to_text
from ._records import attributes_of, imported_class, name_of
from ._result_classes import ImportedClasses
from ._schema import JsonObject, Proto
from ._text import well_formed

_MESSAGE_CHARACTERS = 2000
_MAX_DEPTH = 8
# An error keeps this many of the errors in its causes, arguments and attributes.
_MOST_NESTED = 16
_CLASSES = ImportedClasses()


class StepError(Exception):
    """A step's stored error whose own class a rerun cannot find. It also belongs to the nearest base that is found."""


def store_error(error: BaseException, size_limit: int) -> JsonObject:
    """Returns the fields of the protocol's `StepError`. If it is too large, its largest parts are left out."""
    message = well_formed(_text_of(error)[: min(_MESSAGE_CHARACTERS, size_limit // 16)])
    details = _describe(error, 0, _MOST_NESTED)
    room = size_limit // 2
    parts = [(holder, name) for holder in (details["attributes"], details["errors"]) for name in holder]
    parts += [(details, "http")] if "http" in details else []
    parts.sort(key=lambda part: len(to_text(part[0][part[1]])))
    while len((text := to_text(details)).encode()) > room and parts:
        holder, name = parts.pop()
        del holder[name]
        details["is_partial"] = True
    if len(text.encode()) > room:
        text = to_text({"classes": details["classes"], "args": [message], "text": message})
    return {"type": well_formed(type(error).__name__)[:256], "message": message, "details": text}


def _text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


def _describe(error: BaseException, depth: int, allowance: int) -> JsonObject:
    """The `allowance` is how many nested errors are kept. Those that the error holds itself share what is left."""
    details: JsonObject = {
        "classes": [name_of(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)],
        "text": encode(_text_of(error), "text"),
        "args": [_stored(each, _text_of(each)) for each in error.args],
        "attributes": {},
        "errors": {},
    }
    # An argument is under its position.
    held = {"__cause__": error.__cause__} | attributes_of(error) | {str(at): arg for at, arg in enumerate(error.args)}
    nested = [(name, value) for name, value in held.items() if isinstance(value, BaseException)][:allowance]
    for name, value in nested:
        details["errors"][well_formed(name)] = _describe(value, depth + 1, allowance // len(nested) - 1)
    for name, value in attributes_of(error).items():
        # A built-in error, such as OSError, prints an attribute that is set to None and omits one that is unset.
        if value is None and name not in vars(error) and hasattr(_builtin_base(type(error)), name):
            continue
        with contextlib.suppress(Exception):
            details["attributes"][well_formed(name)] = encode(value, name, _CLASSES)
    with contextlib.suppress(Exception):
        response = error.response  # type: ignore[attr-defined]
        details["response"] = [int(response.status_code), ""]
        details["response"][1] = well_formed(response.text[:16_000])
    if is_http_error(error):
        with contextlib.suppress(Exception):
            details["http"] = encode(describe_response(error), "response")
    lost = (
        vars(error).keys() - details["attributes"].keys() - details["errors"].keys() - ({"response"} & details.keys())
    )
    has_lost = any(not name.startswith("_") for name in lost) or hasattr(type(error), "__getattr__")
    details["is_partial"] = has_lost and "http" not in details
    if isinstance(error, GROUP) and depth < _MAX_DEPTH:
        members = [_describe(each, depth + 1, allowance) for each in error.exceptions]
        details["group"] = [well_formed(error.message), members]
        details["args"] = []
    if hasattr(error, "from_exception_data"):
        with contextlib.suppress(Exception):
            details["validation"] = [error.title, json.loads(well_formed(error.json()))]  # type: ignore[attr-defined]
    return details


def _stored(value: Any, stand_in: str) -> Any:
    try:
        return encode(value, "value", _CLASSES)
    except Exception:
        return encode(stand_in, "value")


def restore_error(stored: Proto, nearby: Iterable[Any]) -> BaseException:
    """`nearby` holds what the step's function can see, among which its local classes are."""
    local_classes = [each for each in nearby if isinstance(each, type)]
    try:
        return _restore(json.loads(stored.details), local_classes)
    except Exception:
        # The server or an agent in another language has stored it.
        return StepError(stored.message)


def _restore(details: JsonObject, local_classes: list[type]) -> BaseException:
    names = details["classes"]
    text = decode(details["text"])
    for name in names:
        if not (classes := _find(name, names, local_classes)):
            continue
        bases = classes if name == names[0] else [StepError, *(cls for cls in classes if cls not in StepError.__mro__)]
        # A class may refuse to be subclassed or made in this way. Its bases are tried then.
        with contextlib.suppress(Exception):
            cls = bases[0] if len(bases) == 1 else _subclass(names[0], bases, text)
            error = _make(cls, details, local_classes)
            if _text_of(error) != text or details.get("is_partial"):
                # Something could not be stored, and only a subclass can say so, or supply the text.
                with contextlib.suppress(Exception):
                    error = _make(_subclass(names[0], [cls], text), details, local_classes)
            return error
    return StepError(text)


def _find(name: str, lineage: list[str], local_classes: list[type]) -> list[type]:
    """Returns the classes of this name. A function that defines one makes another each time that it runs."""
    if (imported := imported_class(name)) and issubclass(imported, BaseException):
        return [imported]
    if visible := [cls for cls in local_classes if name_of(cls) == name and issubclass(cls, BaseException)]:
        return visible[:1]
    return list(dict.fromkeys(cls for cls in _descendants(BaseException, lineage) if name_of(cls) == name))


def _descendants(base: type, lineage: list[str]) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for cls in subclasses:
        if name_of(cls) in lineage and "_is_restored" not in vars(cls):
            yield cls
            yield from _descendants(cls, lineage)


def _subclass(name: str, bases: list[type], text: str) -> type:
    module, _, path = name.partition(":")
    members = {"__module__": module, "__qualname__": path, "__str__": lambda _: text, "_is_restored": True}
    inherited = next((base.__getattr__ for base in bases if hasattr(base, "__getattr__")), None)

    def get_attribute(error: BaseException, attribute: str) -> Any:
        if inherited:
            with contextlib.suppress(Exception):
                return inherited(error, attribute)
        missing(attribute)

    members["__getattr__"] = get_attribute
    return type(path.rpartition(".")[2], tuple(bases), members)


def _builtin_base(cls: type) -> Any:
    """Returns the built-in class that lays the error out in memory."""
    while cls.__module__ != "builtins" or "_is_restored" in vars(cls):
        cls = cls.__base__ or object
    return cls


def _make(cls: Any, details: JsonObject, local_classes: list[type]) -> BaseException:
    """Calls none of the class's own code, which may want other arguments than those that the error keeps."""
    if "validation" in details and hasattr(cls, "from_exception_data"):
        title, problems = details["validation"]
        args: Any = details["args"]
        error = cls.from_exception_data(title, [_validation_problem(each) for each in problems])
    elif "group" in details:
        message, members = details["group"]
        args = (message, [_restore(each, local_classes) for each in members])
        error = GROUP.__new__(cls, *args)
    else:
        args = decode(details["args"], _CLASSES)
        error = _builtin_base(cls).__new__(cls)
    nested = {name: _restore(each, local_classes) for name, each in details.get("errors", {}).items()}
    object.__setattr__(error, "args", tuple(nested.get(str(at), each) for at, each in enumerate(args)))
    attributes = details.get("attributes", {})
    if "response" in details and "response" not in attributes:
        with contextlib.suppress(Exception):
            object.__setattr__(error, "response", StoredResponse(*details["response"]))
    for name, stored in attributes.items():
        with contextlib.suppress(Exception):
            object.__setattr__(error, name, decode(stored, _CLASSES))
    for name, each in nested.items():
        if not name.isdigit():
            with contextlib.suppress(Exception):
                object.__setattr__(error, name, each)
    if "http" in details and is_http_error(error):
        restore_response(error, *decode(details["http"]))
    return cast(BaseException, error)


def _validation_problem(problem: JsonObject) -> JsonObject:
    """Pydantic's `ValidationError` can be made only from a list of these."""
    core = sys.modules["pydantic_core"]
    try:
        is_known = core.PydanticKnownError(problem["type"], problem.get("ctx")).message() == problem["msg"]
    except Exception:
        is_known = False
    kind = problem["type"] if is_known else core.PydanticCustomError(problem["type"], problem["msg"])
    return problem | {"type": kind, "loc": tuple(problem["loc"])}
