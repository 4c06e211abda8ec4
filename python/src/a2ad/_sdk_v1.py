"""Converts to and from the types of SDK 1.x. They are the same protobuf messages, so their bytes pass through."""

from importlib import import_module
from typing import Any

from ._events import INTERNAL_ERROR, refusal
from ._schema import SUBMITTED, JsonObject, Proto, field


class SdkV1:
    def __init__(self, types: Any) -> None:
        self.types = types

    def request(self, turn: Proto) -> Any:
        request = self.types.SendMessageRequest()
        request.message.MergeFromString(turn.message.SerializeToString())
        request.configuration.accepted_output_modes.extend(turn.accepted_output_modes)
        if turn.HasField("metadata"):
            request.metadata.MergeFromString(turn.metadata.SerializeToString())
        return request

    def task(self, task: Proto) -> Any:
        return self.types.Task.FromString(task.SerializeToString())

    def current_task(self, turn: Proto) -> Any:
        """On this SDK's server, the question that is being answered is in the status and not yet in the history."""
        task = self.task(turn.task)
        if task.history and task.history[-1] == task.status.message:
            del task.history[-1]
        return task

    def is_blank(self, task: Any) -> bool:
        """Says whether a task tells only that it was submitted."""
        status = task.status
        return status.state == SUBMITTED and not (
            status.HasField("message") or task.artifacts or task.HasField("metadata")
        )

    def encode(self, event: Any) -> bytes:
        """Returns an event as a serialized StreamResponse."""
        if isinstance(event, self.types.TaskArtifactUpdateEvent):
            return field(4, event.SerializeToString())
        if isinstance(event, self.types.TaskStatusUpdateEvent):
            return field(3, event.SerializeToString())
        if isinstance(event, self.types.Message):
            return field(2, event.SerializeToString())
        if isinstance(event, self.types.Task):
            return field(1, event.SerializeToString())
        raise TypeError(f"cannot enqueue a {type(event).__name__}: give a Message, a Task or an update event")

    def refusal(self, error: Exception) -> JsonObject | None:
        """Returns what the client is told, if the error is one of the protocol's."""
        errors = import_module("a2a.utils.errors")
        if not isinstance(error, errors.A2AError):
            return None
        codes = errors.JSON_RPC_ERROR_CODE_MAP
        code = next((codes[kind] for kind in type(error).__mro__ if kind in codes), INTERNAL_ERROR)
        return refusal(code, error.message)
