"""Keeps the response that an HTTP error holds, since a handler commonly looks at its status and its body."""

import contextlib
import io
import json
import sys
from typing import Any, NoReturn

_BODY_BYTES = 1 << 20


def missing(name: str) -> NoReturn:
    raise AttributeError(f"this error was replayed from a stored step, and has no {name!r}")


class StoredResponse:
    """Stands for the `response` of an error of httpx or requests."""

    def __init__(self, status_code: int, text: str) -> None:
        self.status_code = status_code
        self.text = text

    def json(self) -> Any:
        return json.loads(self.text)

    def __getattr__(self, name: str) -> NoReturn:
        missing(name)


class _StoredBody(io.BytesIO):
    """An `HTTPError` asks its body for every attribute that it lacks."""

    def __getattr__(self, name: str) -> NoReturn:
        missing(name)


def is_http_error(error: BaseException) -> bool:
    """Recognizes urllib's `HTTPError`, which is also the open response."""
    return isinstance(error, getattr(sys.modules.get("urllib.error"), "HTTPError", ()))


def buffer_body(error: Any) -> None:
    """Reads the body, so that it can be both stored and read by the agent. This may block."""
    body = b""
    with contextlib.suppress(Exception):
        body = error.fp.read(_BODY_BYTES)
    with contextlib.suppress(Exception):
        _set_body(error, io.BytesIO(body))


def describe_response(error: Any) -> list[Any]:
    """Raises if the body is not in memory."""
    headers = [[str(name), str(value)] for name, value in (error.hdrs or {}).items()]
    return [headers, error.fp.getvalue()[:_BODY_BYTES]]


def restore_response(error: Any, headers: list[list[str]], body: bytes) -> None:
    if "hdrs" not in vars(error):
        from http.client import HTTPMessage

        error.hdrs = HTTPMessage()
        for name, value in headers:
            error.hdrs[name] = value
    _set_body(error, _StoredBody(body))


def _set_body(error: Any, body: io.BytesIO) -> None:
    # The error keeps each method of its old body that has been used.
    for name in [name for name, held in vars(error).items() if callable(held) and hasattr(io.BytesIO, name)]:
        delattr(error, name)
    sys.modules["urllib.response"].addinfourl.__init__(error, body, error.hdrs, error.filename, error.code)
