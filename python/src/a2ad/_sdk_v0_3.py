"""Converts to and from the Pydantic models of SDK 0.3."""

import base64
from importlib import import_module
from typing import Any

from . import _schema as schema
from ._events import INTERNAL_ERROR, refusal
from ._schema import JsonObject, Proto, to_plain

# The index of each name is the state's number in A2A 1.0.
_STATES = (
    "unknown",
    "submitted",
    "working",
    "completed",
    "failed",
    "canceled",
    "input-required",
    "rejected",
    "auth-required",
)

# Apart from an editor's `$schema`, they say how to reach the agent, which the server says itself.
# 1.0 has security schemes too, in another form.
_OLD_CARD_FIELDS = {
    "$schema",
    "additionalinterfaces",
    "preferredtransport",
    "protocolversion",
    "security",
    "securityschemes",
    "supportsauthenticatedextendedcard",
    "url",
}


class SdkV03:
    def __init__(self, types: Any) -> None:
        self.types = types

    def request(self, turn: Proto) -> Any:
        return self.types.MessageSendParams(
            message=_old_message(turn.message),
            configuration={"accepted_output_modes": list(turn.accepted_output_modes) or None},
            metadata=_old_metadata(turn),
        )

    def task(self, task: Proto) -> Any:
        status = task.status
        return self.types.Task(
            id=task.id,
            context_id=task.context_id,
            status={
                "state": _STATES[status.state],
                "message": _old_message(status.message) if status.HasField("message") else None,
                "timestamp": to_plain(status.timestamp) if status.HasField("timestamp") else None,
            },
            history=[_old_message(message) for message in task.history],
            artifacts=[_old_artifact(artifact) for artifact in task.artifacts] or None,
            metadata=_old_metadata(task),
        )

    def current_task(self, turn: Proto) -> Any:
        """On this SDK's server, the question and its answer are in the history, and the status has only a state."""
        task = self.task(turn.task)
        task.status.message = None
        task.history.append(self.types.Message(**_old_message(turn.message)))
        return task

    def is_blank(self, task: Any) -> bool:
        """Says whether a task tells only that it was submitted."""
        return task.status.state == "submitted" and not (task.status.message or task.artifacts or task.metadata)

    def encode(self, event: Any) -> bytes:
        """Returns an event as a serialized StreamResponse."""
        if isinstance(event, self.types.TaskArtifactUpdateEvent):
            kind = "artifact_update"
            fields = {"artifact": _new_artifact(event.artifact), "append": event.append, "last_chunk": event.last_chunk}
        elif isinstance(event, self.types.TaskStatusUpdateEvent):
            kind, fields = "status_update", {"status": _new_status(event.status)}
        elif isinstance(event, self.types.Message):
            kind, fields = "message", _new_message(event)
        elif isinstance(event, self.types.Task):
            artifacts = [_new_artifact(artifact) for artifact in event.artifacts or ()]
            kind, fields = "task", {"status": _new_status(event.status), "artifacts": artifacts}
        else:
            raise TypeError(f"cannot enqueue a {type(event).__name__}: give a Message, a Task or an update event")
        fields["metadata"] = _new_metadata(event)
        return bytes(schema.StreamResponse(**{kind: fields}).SerializeToString())

    def refusal(self, error: Exception) -> JsonObject | None:
        """Returns what the client is told, if the error is one of the protocol's."""
        if not isinstance(error, import_module("a2a.utils.errors").ServerError):
            return None
        inner = getattr(error.error, "root", error.error) or self.types.InternalError()
        return refusal(getattr(inner, "code", INTERNAL_ERROR), getattr(inner, "message", None) or error)


def without_old_fields(card: Any) -> Any:
    """Drops the fields that a card has only in 0.3, so that any other unknown field can be refused as a mistake."""
    card = _without(card, _OLD_CARD_FIELDS)
    if isinstance(card, dict):
        if "capabilities" in card:
            card["capabilities"] = _without(card["capabilities"], {"statetransitionhistory"})
        if isinstance(card.get("skills"), list | tuple):
            card["skills"] = [_without(skill, {"security"}) for skill in card["skills"]]
    return card


def _without(holder: Any, names: set[str]) -> Any:
    """The names are in lower case, and match both camelCase and snake_case."""
    if not isinstance(holder, dict):
        return holder
    return {key: value for key, value in holder.items() if str(key).replace("_", "").lower() not in names}


def _old_metadata(holder: Proto) -> Any:
    return to_plain(holder.metadata) if holder.HasField("metadata") else None


def _old_part(part: Proto) -> JsonObject:
    content = part.WhichOneof("content")
    old: JsonObject
    if content == "text":
        old = {"kind": "text", "text": part.text}
    elif content == "data":
        # In 0.3, data is always an object.
        data = to_plain(part.data)
        old = {"kind": "data", "data": data if isinstance(data, dict) else {"value": data}}
    else:
        file = {"uri": part.url} if content == "url" else {"bytes": base64.b64encode(part.raw).decode()}
        old = {"kind": "file", "file": {**file, "name": part.filename or None, "mime_type": part.media_type or None}}
    return {**old, "metadata": _old_metadata(part)}


def _old_message(message: Proto) -> JsonObject:
    return {
        "message_id": message.message_id,
        "context_id": message.context_id or None,
        "task_id": message.task_id or None,
        "role": "user" if message.role == schema.ROLE_USER else "agent",
        "parts": [_old_part(part) for part in message.parts],
        "metadata": _old_metadata(message),
        "extensions": list(message.extensions) or None,
        "reference_task_ids": list(message.reference_task_ids) or None,
    }


def _old_artifact(artifact: Proto) -> JsonObject:
    return {
        "artifact_id": artifact.artifact_id,
        "name": artifact.name or None,
        "description": artifact.description or None,
        "parts": [_old_part(part) for part in artifact.parts],
        "metadata": _old_metadata(artifact),
        "extensions": list(artifact.extensions) or None,
    }


def _new_json(kind: Any, value: Any) -> Proto:
    """Takes whatever the SDK's own server would, such as dates and nested models."""
    return schema.from_plain(kind, import_module("pydantic_core").to_jsonable_python(value))


def _new_metadata(holder: Any) -> Proto:
    return _new_json(schema.Struct, holder.metadata) if holder.metadata else None


def _new_part(wrapper: Any) -> JsonObject:
    part = getattr(wrapper, "root", wrapper)
    if part.kind == "text":
        new = {"text": part.text}
    elif part.kind == "data":
        new = {"data": _new_json(schema.Value, part.data)}
    else:
        file = part.file
        new = {"url": file.uri} if hasattr(file, "uri") else {"raw": base64.b64decode(file.bytes, altchars=b"-_")}
        new.update(filename=file.name, media_type=file.mime_type)
    new["metadata"] = _new_metadata(part)
    return new


def _new_message(message: Any) -> JsonObject:
    return {
        "message_id": message.message_id,
        "parts": [_new_part(part) for part in message.parts],
        "metadata": _new_metadata(message),
        "extensions": message.extensions,
        "reference_task_ids": message.reference_task_ids,
    }


def _new_artifact(artifact: Any) -> JsonObject:
    return {
        "artifact_id": artifact.artifact_id,
        "name": artifact.name,
        "description": artifact.description,
        "parts": [_new_part(part) for part in artifact.parts],
        "metadata": _new_metadata(artifact),
        "extensions": artifact.extensions,
    }


def _new_status(status: Any) -> JsonObject:
    message = None if status.message is None else _new_message(status.message)
    return {"state": _STATES.index(status.state.value), "message": message}
