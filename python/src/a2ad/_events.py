"""Builds the parts, messages and events that a turn sends, as the arguments of their protobuf classes."""

from typing import Any

from . import _schema as schema
from ._schema import JsonObject, from_plain

INTERNAL_ERROR = -32603
_REFUSAL_CHARACTERS = 16_000


def data_part(data: Any) -> JsonObject:
    return {"data": from_plain(schema.Value, data)}


def message_of(text: str | None, data: Any) -> JsonObject | None:
    if not isinstance(text, str | None):
        raise TypeError(f"the text must be a str, not {type(text).__name__}: pass other values as data=...")
    parts = ([] if text is None else [{"text": text}]) + ([] if data is None else [data_part(data)])
    return {"parts": parts} if parts else None


def status_update(state: int, text: str | None, data: Any) -> JsonObject:
    return {"status_update": {"status": {"state": state, "message": message_of(text, data)}}}


def metadata_update(metadata: JsonObject) -> JsonObject:
    return {"status_update": {"status": {"state": schema.WORKING}, "metadata": from_plain(schema.Struct, metadata)}}


def refusal(code: int, text: object) -> JsonObject:
    """Returns an executor's error as a `Refusal`, whatever its code and its text hold."""
    fits = -(1 << 31) <= code < 1 << 31
    text = str(text)[:_REFUSAL_CHARACTERS].encode(errors="backslashreplace").decode()
    return {"code": code if fits else INTERNAL_ERROR, "text": text}
