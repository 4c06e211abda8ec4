"""The terms of a question, as `a2ad.testing` shows and enforces them."""

import contextlib
import importlib
import json
import uuid
from dataclasses import dataclass
from typing import Any

from . import _schema as schema
from ._public_json import checked
from ._schema import JsonObject, Proto

_EXTENSION = "https://github.com/a2aproject/experimental-ext-structured-input/tree/main/v1"
_ANSWERS_KEY = "a2ad/answers"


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


def show_schema(message: Proto, wanted: JsonObject) -> None:
    """Adds the part by which the server shows a schema to clients."""
    message.message_id = message.message_id or str(uuid.uuid4())
    _add_data(message, wanted, {"type": "input_schema", "id": message.message_id})
    message.parts[-1].media_type = "application/schema+json"
    message.extensions.append(_EXTENSION)


def admit_answer(question: Question, question_id: str, answer: Proto, caller: str, owner: str) -> None:
    """Raises if the server would refuse this answer, and otherwise gives it the form in which the agent gets it."""
    pattern = caller.rpartition("/")[0] + "/*" if caller.startswith("user:") else caller.partition(":")[0] + ":*"
    # A pattern does not let the task's owner approve it.
    entries = {caller} if caller == owner else {caller, pattern}
    if question.approvers and not entries.intersection(question.approvers):
        raise PermissionError(f"only the question's approvers may answer it: {caller} is not in {question.approvers}")
    if _ANSWERS_KEY in answer.metadata.fields:
        if answer.metadata.fields[_ANSWERS_KEY].string_value != question_id:
            raise ValueError("the answer is for a question that is not the open one")
        del answer.metadata.fields[_ANSWERS_KEY]
    if question.schema is not None and (problem := _fit(answer, question.schema)):
        raise ValueError(f"the answer does not fit the question's schema: {problem}")


def _fit(answer: Proto, wanted: JsonObject) -> str | None:
    """Returns why an answer does not fit. If it is a text with exactly one reading that does, that is added as data."""
    if data := schema.data_of(answer.parts):
        return _problem(data[0], wanted) if len(data) == 1 else "it may have only one data part"
    if not all(part.HasField("text") for part in answer.parts):
        return "beside a file, it needs a data part"
    text = schema.text_of(answer.parts)
    readings = [text]
    with contextlib.suppress(ValueError):
        readings.insert(0, checked(json.loads(text), "answer"))
    fitting = [reading for reading in readings if not _problem(reading, wanted)]
    if len(fitting) == 1:
        _add_data(answer, fitting[0], {"type": "structured_input"})
    return None if fitting else _problem(readings[0], wanted)


def _problem(data: Any, wanted: JsonObject) -> str | None:
    try:
        jsonschema = importlib.import_module("jsonschema")
    except ImportError:
        raise RuntimeError("a2ad.testing cannot check an answer against its schema: pip install jsonschema") from None
    # The server follows no reference to another document, and an empty registry fetches none.
    registry = importlib.import_module("referencing").Registry()
    try:
        jsonschema.validate(data, wanted, registry=registry)
    except jsonschema.ValidationError as error:
        return f"at {error.json_path}, {error.message}"
    return None


def _add_data(message: Proto, data: Any, tags: JsonObject) -> None:
    metadata = schema.from_plain(schema.Struct, {_EXTENSION: tags})
    message.parts.add(data=schema.from_plain(schema.Value, data), metadata=metadata)
