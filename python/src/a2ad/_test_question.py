"""The terms of a question, as `a2ad.testing` shows and enforces them."""

import importlib
import json
from dataclasses import dataclass

from . import _schema as schema
from ._schema import JsonObject, Proto


@dataclass(frozen=True, kw_only=True)
class Question:
    """The terms on which a task's question may be answered."""

    timeout: float | None
    """The seconds from the question to its deadline, or None if it has none."""
    approvers: list[str] | None
    """Who may answer, or None if that is the task's caller."""
    schema: JsonObject | None
    """The JSON Schema that the answer's data must fit, or None."""


def read_question(terms: Proto) -> Question:
    return Question(
        timeout=terms.timeout_seconds if terms.HasField("timeout_seconds") else None,
        approvers=list(terms.approvers) or None,
        schema=json.loads(terms.schema) if terms.schema else None,
    )


def check_answer(question: Question, answer: Proto, caller: str) -> None:
    """Raises if the server would refuse this answer."""
    if question.approvers and not any(_names(approver, caller) for approver in question.approvers):
        raise PermissionError(f"{caller} may not answer this question: its approvers are {question.approvers}")
    if question.schema is not None:
        _check_data(question.schema, answer)


def _names(approver: str, caller: str) -> bool:
    return approver == caller or (approver.endswith(":*") and caller.startswith(approver[:-1]))


def _check_data(wanted: JsonObject, answer: Proto) -> None:
    try:
        jsonschema = importlib.import_module("jsonschema")
    except ImportError:
        raise RuntimeError("a2ad.testing cannot check an answer against its schema: pip install jsonschema") from None
    data = schema.data_of(answer.parts)
    if len(data) != 1:
        raise ValueError('the question has a schema, so its answer needs one data part, as in {"parts": [{"data": …}]}')
    try:
        jsonschema.validate(data[0], wanted)
    except jsonschema.ValidationError as error:
        raise ValueError(
            f"the answer does not fit the question's schema at {error.json_path}: {error.message}"
        ) from None
