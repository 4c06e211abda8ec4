"""The terms on which a question may be answered: by when, by whom and in what form."""

import json
import math
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Protocol

from ._public_json import checked
from ._schema import JsonObject
from ._text import well_formed


class Model(Protocol):
    """A model of Pydantic 2."""

    @classmethod
    def model_json_schema(cls) -> JsonObject: ...


def question_terms(
    timeout: float | timedelta | None, approvers: Iterable[str] | None, schema: JsonObject | type[Model] | None
) -> JsonObject:
    """Returns the fields of a `Question`, which are none if the question has no terms."""
    terms: JsonObject = {}
    if timeout is not None:
        terms["timeout_seconds"] = _seconds(timeout)
    if approvers is not None:
        terms["approvers"] = _callers(approvers)
    if schema is not None:
        terms["schema"] = _schema_text(schema)
    return terms


def _seconds(timeout: object) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"turn.ask takes seconds or a timedelta as timeout, not {timeout!r}")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"the timeout is {seconds} seconds: give 0 or more, or None for no deadline")
    return seconds


def _callers(approvers: Any) -> list[str]:
    if isinstance(approvers, str):
        raise TypeError(f"approvers is a list of callers: write approvers=[{approvers!r}]")
    if not isinstance(approvers, Iterable):
        raise TypeError(f'approvers is a list of callers, such as ["key:supervisor"], not {approvers!r}')
    callers = list(approvers)
    if not callers:
        raise ValueError("approvers is empty, so nobody could answer: name one, or pass None for the task's caller")
    for caller in callers:
        if not isinstance(caller, str) or not caller:
            raise TypeError(f'an approver is a caller\'s name, such as "key:supervisor", not {caller!r}')
        if ":" not in caller and caller != "anonymous":
            raise ValueError(f"the approver {caller!r} must start with its scheme, as in key:{caller}")
    return [well_formed(caller) for caller in callers]


def _schema_text(schema: Any) -> str:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, dict):
        raise TypeError(f"schema is a JSON Schema as a dict, or the class of a Pydantic model, not {schema!r:.80}")
    return json.dumps(checked(schema, "schema"), ensure_ascii=False, separators=(",", ":"))
