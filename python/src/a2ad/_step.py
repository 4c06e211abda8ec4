"""The options of a step, and its policy for retries."""

import math
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta, timezone
from email.utils import parsedate_to_datetime
from typing import Any, Literal
from uuid import UUID

from ._attempt import log
from ._schema import JsonObject
from ._text import well_formed

NAME_BYTES = 256
_KINDS = {None: 0, "model": 1, "tool": 2}
_YEAR_SECONDS = 365 * 86400.0


@dataclass(frozen=True)
class Step:
    """A step's name with its options, to be passed in place of the name. Times are seconds or a `timedelta`."""

    name: str
    _: KW_ONLY
    key: str | int | UUID | None = None
    """Tells this call from the others of its name, in place of its arguments."""
    attempts: int = 1
    """How many tries may fail before the step does."""
    retry_on: type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool] = Exception
    """The errors that are worth another try: a class, a tuple of classes, or a function that says so of an error."""
    backoff: float | timedelta = 1.0
    """The first pause between tries. It doubles each time, with jitter."""
    max_backoff: float | timedelta = 60.0
    """The longest pause, unless the error asks for more."""
    timeout: float | timedelta | None = None
    """How long one try may take. It then raises `TimeoutError`, which is retried whatever `retry_on` says."""
    limit: str | None = None
    """The name of one of the server's shared limits, under which each try runs."""
    kind: Literal["model", "tool"] | None = None
    """What the step calls. It chooses the attributes of the step's spans."""

    def __post_init__(self) -> None:
        check_name("a step's name", self.name)
        if self.key is not None:
            if not isinstance(self.key, str | int | UUID):
                raise TypeError(f"a step's key must be a str, an int or a UUID, not {type(self.key).__name__}")
            check_name("a step's key", str(self.key))
        if self.limit is not None:
            check_name("a step's limit", self.limit)
        if type(self.attempts) is not int or not 1 <= self.attempts < 1 << 32:
            raise ValueError(f"attempts must be a count of at least 1, but it is {self.attempts!r}")
        if isinstance(self.retry_on, type | tuple):
            classes = self.retry_on if isinstance(self.retry_on, tuple) else (self.retry_on,)
            is_valid = all(isinstance(each, type) and issubclass(each, Exception) for each in classes)
        else:
            is_valid = callable(self.retry_on)
        if not is_valid:
            raise TypeError("retry_on must be a class of exception, a tuple of them, or a function that takes an error")
        _check_seconds("backoff", self.backoff)
        _check_seconds("max_backoff", self.max_backoff)
        if self.timeout is not None and _check_seconds("timeout", self.timeout) == 0:
            raise ValueError("timeout must be above 0: leave it out for no timeout")
        if self.kind not in (None, "model", "tool"):
            raise ValueError(f'kind must be "model" or "tool", but it is {self.kind!r}')


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {type(name).__name__}")
    if not 1 <= len(well_formed(name).encode()) <= NAME_BYTES or "\0" in name:
        raise ValueError(f"{what} must have 1 to {NAME_BYTES} bytes and no NUL, but it is {name!r:.300}")


def _check_seconds(option: str, value: float | timedelta) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | timedelta):
        raise TypeError(f"{option} must be a number of seconds or a timedelta, not {value!r}")
    if not 0 <= seconds_of(value) <= _YEAR_SECONDS:
        raise ValueError(f"{option} must be between 0 and a year, but it is {value!r}")
    return seconds_of(value)


def seconds_of(value: float | timedelta) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else value


def begin_fields(step: Step) -> JsonObject:
    """Returns the options as fields of a `BeginStep`."""
    fields: JsonObject = {"name": well_formed(step.name)}
    if step.key is not None:
        fields["key"] = well_formed(str(step.key))
    if step.attempts > 1:
        fields["attempts"] = step.attempts
        fields["backoff_seconds"] = min(seconds_of(step.backoff), seconds_of(step.max_backoff))
        fields["max_backoff_seconds"] = seconds_of(step.max_backoff)
    if step.limit:
        fields["limit"] = well_formed(step.limit)
    if step.kind:
        fields["kind"] = _KINDS[step.kind]
    return fields


def is_retryable(step: Step, error: BaseException) -> bool:
    if step.attempts == 1 or not isinstance(error, Exception):
        return False
    if isinstance(step.retry_on, type | tuple):
        return isinstance(error, step.retry_on)
    try:
        return bool(step.retry_on(error))
    except Exception:
        log.exception("retry_on of the step %r raised, so the step is not tried again", step.name)
        return False


def retry_after(error: BaseException) -> float:
    """Returns the seconds for which an error asks its caller to wait, or 0."""
    readers: list[Callable[[], Any]] = [
        lambda: _delay(error.retry_after),  # type: ignore[attr-defined]
        lambda: _delay_in(error.response.headers),  # type: ignore[attr-defined]
        lambda: _delay_in(error.headers),  # type: ignore[attr-defined]
    ]
    for read in readers:
        try:
            seconds = float(read())
        except Exception:
            # The error is anyone's, so it may lack these or hold anything in them.
            continue
        if math.isfinite(seconds) and seconds > 0:
            return min(seconds, _YEAR_SECONDS)
    return 0


def _delay_in(headers: Any) -> float:
    values = {str(name).lower(): value for name, value in headers.items()}
    try:
        return float(values["retry-after-ms"]) / 1000
    except (KeyError, ValueError):
        return _delay(values["retry-after"])


def _delay(value: Any) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    try:
        return float(value)
    except (TypeError, ValueError):
        moment = parsedate_to_datetime(value) if isinstance(value, str) else value
        return float(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() - time.time())
