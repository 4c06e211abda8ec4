"""Builds the parts, messages and events that a turn sends, as the arguments of their protobuf classes."""

import mimetypes
from typing import Any

from . import _schema as schema
from ._schema import JsonObject, from_plain

INTERNAL_ERROR = -32603
_REFUSAL_CHARACTERS = 16_000


def data_part(data: Any) -> JsonObject:
    return {"data": from_plain(schema.Value, data)}


def file_part(name: str, content: object, url: str | None, media_type: str | None) -> JsonObject:
    """Returns the part without its bytes."""
    if isinstance(content, str):
        raise TypeError("add_file got a str: use Path(...) or .encode()")
    if (content is None) == (url is None):
        raise TypeError("add_file takes either a url or content: bytes, a Path, a binary file or an iterable of bytes")
    media_type = media_type or mimetypes.guess_type(name)[0] or "application/octet-stream"
    # The server only joins the chunks of a file that has a name.
    return {"filename": name if url else name or "file", "media_type": media_type, "url": url}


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
