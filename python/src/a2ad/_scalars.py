"""The stored forms of the standard library's scalars. They are part of the stored format."""

import base64
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from ._public_json import Refused


def _store_moment(moment: datetime | time) -> str | dict[str, Any]:
    """Returns ISO 8601, together with whatever that cannot say."""
    zone = moment.tzinfo
    more: dict[str, Any] = {"fold": 1} if moment.fold else {}
    if isinstance(zone, ZoneInfo) and zone.key:
        more["zone"] = zone.key
    elif zone is not None:
        if (offset := zone.utcoffset(None)) is None:
            raise Refused(TypeError, f"has a time zone of the type {type(zone).__name__}: use zoneinfo.ZoneInfo")
        if isinstance(zone, timezone) and zone.tzname(None) != timezone(offset).tzname(None):
            more["name"] = zone.tzname(None)
    return {"at": moment.isoformat(), **more} if more else moment.isoformat()


def _read_moment(kind: Any, stored: str | dict[str, Any]) -> Any:
    if isinstance(stored, str):
        return kind.fromisoformat(stored)
    moment = kind.fromisoformat(stored["at"])
    if "zone" in stored:
        moment = moment.replace(tzinfo=ZoneInfo(stored["zone"]))
    if "name" in stored:
        moment = moment.replace(tzinfo=timezone(moment.utcoffset(), stored["name"]))
    return moment.replace(fold=stored.get("fold", 0))


def _store_bytes(content: bytes) -> str:
    return base64.b64encode(content).decode()


# Each type has its tag, the function that stores a value, and the one that reads it back.
SCALARS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    datetime: ("a2ad/datetime", _store_moment, lambda stored: _read_moment(datetime, stored)),
    time: ("a2ad/time", _store_moment, lambda stored: _read_moment(time, stored)),
    date: ("a2ad/date", date.isoformat, date.fromisoformat),
    timedelta: ("a2ad/timedelta", lambda it: [it.days, it.seconds, it.microseconds], lambda it: timedelta(*it)),
    Decimal: ("a2ad/decimal", str, Decimal),
    UUID: ("a2ad/uuid", str, UUID),
    bytes: ("a2ad/bytes", _store_bytes, base64.b64decode),
    bytearray: ("a2ad/bytearray", _store_bytes, lambda stored: bytearray(base64.b64decode(stored))),
    type(Path()): ("a2ad/path", str, Path),
    PurePosixPath: ("a2ad/posix-path", str, PurePosixPath),
}
