"""Turns an executor's events into reports. The SDK's server takes some events that A2A's rules do not allow."""

import asyncio
import traceback
from collections.abc import Callable
from typing import Any

from . import _schema as schema
from ._attempt import Attempt, log
from ._events import status_update
from ._late_events import was_work_left, work_left_here
from ._schema import Proto
from ._sdk_v0_3 import SdkV03
from ._sdk_v1 import SdkV1

# A question that need not wait for `execute` to return still waits this long for output that follows it.
_QUESTION_SECONDS = 1
# It waits this long for each artifact from tasks that `execute` has left running. They may be waiting for the answer.
_HELD_QUESTION_SECONDS = 10
_ACCEPT = schema.StreamResponse(status_update={"status": {"state": schema.WORKING}}).SerializeToString()


class ExecutorOutput:
    def __init__(self, attempt: Attempt, sdk: SdkV1 | SdkV03, pass_on: Callable[[str, Any], None]) -> None:
        self.attempt = attempt
        self.has_returned = False
        # The number of events since `execute` returned.
        self.late_events = 0
        # This is set when the turn may have ended, and for each late event.
        self.changed = asyncio.Event()
        # The state of the executor's last status, or input-required while a question is held back.
        self.state = 0
        self._sdk = sdk
        # This takes a task's id and an event for its next turn.
        self._pass_on = pass_on
        self._has_next_turn = False
        # A question ends the turn, so it is held back until the executor has no more to say.
        self._question: Proto = None
        # An executor of 0.3 has marked a status as its last, so a question need not wait for `execute` to return.
        self._is_final = False
        self._timer: asyncio.TimerHandle | None = None
        self._is_question_held = False
        # The status of a task that was sent back as it came. It stands unless the executor gives another.
        self._unchanged_status: Proto = None
        # Updates that had no parts, by their artifact's id. Each goes out with that artifact's next chunk.
        self._empty_updates: dict[str, Proto] = {}
        self._watched: set[asyncio.Task[Any]] = set()
        self._has_warned = False
        self._has_events = False
        self._has_artifacts = False

    def add(self, event: Any) -> None:
        if self.attempt.over:
            if self._has_next_turn or (self.attempt.stop_reason == "superseded" and self.state in schema.ASKING):
                self._pass_on(self.attempt.request.task_id, event)
            else:
                self._warn_of_drop()
            return
        self._has_events = True
        if self.has_returned:
            self._note_late_event()
        if isinstance(event, self._sdk.types.Task):
            self._add_task(event)
        else:
            self._add_update(self._sdk.encode(event))
        self._is_final |= getattr(event, "final", False)
        if self._is_question_held and self._question is not None:
            # Progress reports do not prolong the wait, since they may go on until the answer comes.
            if isinstance(event, self._sdk.types.TaskArtifactUpdateEvent):
                self._ask_after(_HELD_QUESTION_SECONDS)
        elif self.has_returned or self._is_final:
            self._is_question_held = False
            self._ask_after(_QUESTION_SECONDS)

    def hold_question(self) -> None:
        """Lets the tasks that `execute` has left running deliver before its question ends the turn."""
        if self._question is not None and not self._is_final:
            self._is_question_held = True
            self._ask_after(_HELD_QUESTION_SECONDS)

    def _ask_after(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._question is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._ask_now)

    def _ask_now(self) -> None:
        self.finish(leaves_work=self._is_question_held)

    def accept(self) -> None:
        self.attempt.emit(_ACCEPT)

    def finish(self, *, leaves_work: bool = False) -> None:
        """Ends the turn of an executor that has said all that it will."""
        try:
            self._flush_artifacts()
            last = self._last_status()
            if not self.attempt.over:
                state = self.state if last is None else last.status_update.status.state
                self._has_next_turn = state in schema.ASKING
            if last is not None:
                self.attempt.emit(last.SerializeToString(), self._checkpoint(leaves_work))
                if last.status_update.status.state in schema.ENDS_TURN:
                    self.attempt.end()
        except ValueError:
            self.attempt.fail(traceback.format_exc())
        self.attempt.end(finished=True)
        self.changed.set()

    def fail(self, text: str) -> None:
        """Fails the task with a reason that the client sees."""
        self._emit(schema.StreamResponse(**status_update(schema.FAILED, text, None)))
        self.attempt.end()

    def close(self) -> None:
        """Lets go of the timer and of the executor's tasks, which may outlive the turn."""
        if self._timer is not None:
            self._timer.cancel()
        while self._watched:
            self._watched.pop().remove_done_callback(self._check_ending)

    def _checkpoint(self, leaves_work: bool) -> str:
        """Tells the next turn whether work goes on in this process. It is empty if there is nothing to change."""
        if leaves_work:
            return work_left_here()
        return "{}" if was_work_left(self.attempt.request) else ""

    def _last_status(self) -> Proto:
        """The status that ends the turn, or None if the task simply completes."""
        before = self.attempt.request.task.status
        if self._question is not None:
            return self._question
        if self._unchanged_status is not None:
            return schema.StreamResponse(status_update={"status": self._unchanged_status})
        if not self._has_events and before.state in schema.ASKING:
            return schema.StreamResponse(status_update={"status": before})
        if self.state == schema.WORKING and not self._has_artifacts:
            text = "The executor returned while the task was working, with no final state and no artifact."
            return schema.StreamResponse(**status_update(schema.FAILED, text, None))
        return None

    def _add_task(self, event: Any) -> None:
        """Adds what is new in a whole task. Many executors begin a follow-up by sending the task back as it was."""
        if self._sdk.is_blank(event):
            self.accept()
            return
        request = self.attempt.request
        before = self._decode_task(self._sdk.current_task(request)) if request.HasField("task") else schema.Task()
        after = self._decode_task(event)
        for artifact in after.artifacts:
            if artifact not in before.artifacts:
                self._add_artifact(schema.StreamResponse(artifact_update={"artifact": artifact}))
        is_new = after.status.state and after.status != before.status
        update = {
            "status": after.status if is_new else {"state": schema.WORKING},
            "metadata": after.metadata if after.metadata != before.metadata else None,
        }
        self._add_status(schema.StreamResponse(status_update=update))
        if not is_new and after.status.state in schema.ASKING:
            self._unchanged_status = after.status

    def _decode_task(self, task: Any) -> Proto:
        return schema.StreamResponse.FromString(self._sdk.encode(task)).task

    def _add_update(self, encoded: bytes) -> None:
        event = schema.StreamResponse.FromString(encoded)
        if event.HasField("status_update"):
            self._add_status(event)
        elif event.HasField("message"):
            _fill(event.message)
            self._end_with(event)
        elif event.artifact_update.artifact.parts and not self._empty_updates:
            self._has_artifacts = True
            self.attempt.emit(encoded)
        else:
            self._add_artifact(event)

    def _add_status(self, event: Proto) -> None:
        status = event.status_update.status
        if status.message.HasField("metadata"):
            _fill(status.message)
        if not status.message.parts:
            status.ClearField("message")
        self._unchanged_status = None
        if status.state == schema.INPUT_REQUIRED:
            self._withdraw_question()
            self._question = event
            self.accept()
        elif status.state in schema.ENDED:
            self._end_with(event)
        elif status.state == schema.AUTH_REQUIRED:
            self._withdraw_question()
            self._emit(event)
        else:
            self._emit(event)
        self.state = status.state if self._question is None else schema.INPUT_REQUIRED

    def _add_artifact(self, event: Proto) -> None:
        self._has_artifacts = True
        update = event.artifact_update
        earlier = self._empty_updates.pop(update.artifact.artifact_id, None)
        if earlier is not None and update.append:
            update.append = earlier.artifact_update.append
            earlier.MergeFrom(event)
            event = earlier
            update = event.artifact_update
        if update.artifact.parts or update.last_chunk:
            # The server adds nothing for an empty text that closes an artifact.
            _fill(update.artifact)
            self._emit(event)
        else:
            self._empty_updates[update.artifact.artifact_id] = event

    def _flush_artifacts(self) -> None:
        events, self._empty_updates = self._empty_updates, {}
        for event in events.values():
            event.artifact_update.last_chunk = True
            self._add_artifact(event)

    def _withdraw_question(self) -> None:
        """A question that a later status replaces remains in the history, as a progress message."""
        if self._question is not None:
            question, self._question = self._question, None
            question.status_update.status.state = schema.WORKING
            self._emit(question)

    def _end_with(self, event: Proto) -> None:
        self._flush_artifacts()
        self._withdraw_question()
        self._emit(event)
        self.attempt.end()
        self.changed.set()

    def _emit(self, event: Proto) -> None:
        self.attempt.emit(event.SerializeToString())

    def _note_late_event(self) -> None:
        self.late_events += 1
        self.changed.set()
        task = asyncio.current_task()
        if task is not None and task not in self._watched:
            self._watched.add(task)
            task.add_done_callback(self._check_ending)

    def _check_ending(self, task: asyncio.Task[Any]) -> None:
        """Fails the turn if a task that was delivering its output has broken off."""
        self._watched.discard(task)
        if self.attempt.over:
            return
        if task.cancelled():
            self.attempt.fail("an asyncio task was canceled while it delivered the executor's output")
        elif error := task.exception():
            self.attempt.fail("".join(traceback.format_exception(type(error), error, error.__traceback__)))
        self.changed.set()

    def _warn_of_drop(self) -> None:
        if self.attempt.stop_reason is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "task %s: dropping events that came after the turn's end; enqueue them before the final status",
                self.attempt.request.task_id,
            )


def _fill(holder: Proto) -> None:
    """Gives a message or an artifact the one part that A2A requires, if it has none."""
    if not holder.parts:
        holder.parts.add(text="")
