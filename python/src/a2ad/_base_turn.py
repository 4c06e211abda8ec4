"""What a turn reads and how it ends, which is the same for coroutines and for plain functions."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal

from . import _schema as schema
from ._artifacts import ArtifactIds
from ._attempt import Attempt
from ._checkpoint import Checkpoint
from ._children import Children, wait_report
from ._events import message_of, status_update
from ._files import Content, File, Upload, files_of
from ._names import message_number
from ._private_json import decode, encode, to_text
from ._question import Model, question_terms
from ._release_2 import OldResults
from ._schema import JsonObject, to_plain
from ._steps import Steps
from ._text import TextStream, well_formed, with_well_formed_text

_ALL_MESSAGES = (1 << 32) - 1
_FIRST_STEP = threading.Lock()
_WOKEN_BY: dict[int, Literal["children", "timer", "timeout"]] = {
    schema.WOKEN_BY_CHILDREN: "children",
    schema.WOKEN_BY_TIMER: "timer",
    schema.WOKEN_BY_TIMEOUT: "timeout",
}


class Outcome:
    """How a turn ends. Get one from a method such as `turn.ask`, and return it."""

    def __init__(self, event: JsonObject | None = None, *, saves_state: bool = False, **report: Any) -> None:
        self._event = event
        # This is true if another turn follows. A rerun is not another turn.
        self._saves_state = saves_state
        self._report = report
        # The terms of the question that the event asks.
        self._question: JsonObject | None = None


class BaseTurn:
    """What `Turn` and `BlockingTurn` share."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._request = attempt.request
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._memory: JsonObject | None = None
        # Several of the turn's threads may take their first look at the memory at once.
        self._memory_lock = threading.Lock()
        self._state: JsonObject | None = None
        self._output_id: str | None = None
        self._output = TextStream()
        self._artifact_ids = ArtifactIds(self._request)
        self._uploads: set[Upload] = set()
        self._made_outcome = False
        self._made_wait = False
        self._used_steps: Steps | None = None

    @property
    def text(self) -> str:
        """The message's text parts, with a line break between them."""
        return schema.text_of(self._request.message.parts)

    @cached_property
    def message(self) -> JsonObject:
        """The client's message, in A2A's JSON form."""
        return dict(to_plain(self._request.message))

    @cached_property
    def files(self) -> list[File]:
        """The message's files."""
        return files_of(self._request.message.parts)

    @cached_property
    def data(self) -> list[Any]:
        """The values of the message's data parts."""
        return schema.data_of(self._request.message.parts)

    @property
    def caller(self) -> str:
        """Who is calling, such as `key:alice` or `anonymous`."""
        return str(self._request.caller)

    @property
    def attempt(self) -> int:
        """1, or more in a rerun."""
        return int(self._request.attempt)

    @property
    def woken_by(self) -> Literal["children", "timer", "timeout"] | None:
        """What ended the task's wait, or None if this turn was started by its message.

        After `timeout`, nobody has answered the task's question, and the message is the one from before it.
        """
        return _WOKEN_BY.get(self._request.woken_by)

    @property
    def wakes(self) -> int:
        """How many waits and unanswered questions there have been since the message."""
        return int(self._request.wakes)

    @property
    def answered_by(self) -> str | None:
        """Who has answered the task's question with this message. It is None for a first one and after a timeout."""
        return str(self._request.answered_by) or None

    @property
    def task_id(self) -> str:
        """The id that the task has or will have."""
        return str(self._request.task_id)

    @property
    def context_id(self) -> str:
        """The id of the conversation."""
        return str(self._request.message.context_id)

    @cached_property
    def task(self) -> JsonObject | None:
        """The task's ids, status and metadata as this turn began. It is only there for a follow-up, a wake or a rerun.

        `history` gives its messages, and `find_task` its artifacts.
        """
        return to_plain(self._request.task) if self._request.HasField("task") else None

    @cached_property
    def metadata(self) -> JsonObject:
        """The metadata of the request, as opposed to the message's own."""
        return dict(to_plain(self._request.metadata))

    @property
    def accepted_output_modes(self) -> list[str]:
        """The media types that the client takes. An empty list means any."""
        return list(self._request.accepted_output_modes)

    @property
    def extensions(self) -> list[str]:
        """The card's extensions that the client turned on."""
        return list(self._request.extensions)

    @property
    def trace(self) -> dict[str, str]:
        """The `traceparent` and `tracestate` headers that carry the trace on."""
        return dict(self._request.trace)

    @property
    def memory(self) -> JsonObject:
        """The conversation's private JSON. If it has changed, it is saved with the outcome that the agent returns."""
        with self._memory_lock:
            if self._memory is None:
                self._report_memory_use()
                self._memory = decode(json.loads(self._request.memory or "{}"))
            return self._memory

    @memory.setter
    def memory(self, memory: JsonObject) -> None:
        if not isinstance(memory, dict):
            raise TypeError("turn.memory must be a dict: put this value under a key")
        with self._memory_lock:
            if self._memory is None:
                self._report_memory_use()
            self._memory = memory

    def _report_memory_use(self) -> None:
        """Tells the server at once, so that it can hold back the conversation's next message."""
        report = partial(self._attempt.report, reads_memory=True)
        if threading.get_ident() == self._loop_thread:
            report()
        else:
            # The loop is closed if the worker has ended meanwhile.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(report)

    @property
    def state(self) -> JsonObject:
        """The task's private JSON. It is saved with a wait or a question, for the turns that follow.

        A rerun starts from the top, and so gets the state as it was when the turn first began.
        """
        if self._state is None:
            self._state = self._checkpoint.state()
        return self._state

    @state.setter
    def state(self, state: JsonObject) -> None:
        if not isinstance(state, dict):
            raise TypeError("turn.state must be a dict: put this value under a key")
        self._state = state

    @property
    def stop_reason(self) -> str | None:
        """Why the turn was stopped, or None while it runs.

        It is `canceled`, `timed_out`, `superseded`, `draining`, `over_limit`, `failed` or `disconnected`.
        """
        return self._attempt.stop_reason

    def now(self) -> float:
        """Returns the time as `time.time()` does. In `a2ad.testing`, timers that are skipped move it on."""
        return self._attempt.now()

    def reply(self, text: str | None = None, *, data: Any = None) -> Outcome:
        """Answers with a message. That makes no task if nothing came before it, and otherwise completes the task."""
        if text is None and data is None:
            raise TypeError("a reply needs text or data: return None to complete the task without one")
        return self._outcome({"message": message_of(text, data)})

    def ask(
        self,
        text: str,
        *,
        data: Any = None,
        timeout: float | timedelta | None = None,
        approvers: Iterable[str] | None = None,
        schema: JsonObject | type[Model] | None = None,
    ) -> Outcome:
        """Asks the client. Its answer starts the task's next turn.

        Args:
            text: The question.
            data: A JSON value to send with it.
            timeout: Seconds or a timedelta. With no answer by then, the agent is called again with the same message,
                steps and state, and `woken_by` is `timeout`.
            approvers: The only callers who may answer, such as `key:supervisor`. `answered_by` says who did.
            schema: A JSON Schema or a Pydantic model's class. An answer whose data does not fit is refused.
        """
        return self._ask(text, data, question_terms(timeout, approvers, schema))

    def _ask(self, text: str, data: Any, terms: JsonObject) -> Outcome:
        # A server from before steps would pass over the terms, and let the task's caller approve.
        if terms and not self._attempt.has_steps:
            raise RuntimeError("this server is too old for a question's timeout, approvers or schema: upgrade it")
        outcome = self._outcome(status_update(schema.INPUT_REQUIRED, text, data), saves_state=True)
        outcome._question = terms
        return outcome

    def require_auth(self, text: str, *, data: Any = None) -> Outcome:
        """Asks the client for credentials. Its next message starts the task's next turn."""
        return self._outcome(status_update(schema.AUTH_REQUIRED, text, data), saves_state=True, finished=True)

    def wait(
        self, *, children: Literal["all", "any"] | None = None, seconds: float | timedelta | None = None
    ) -> Outcome:
        """Parks the task until its children have ended or one asks, or for a time, whichever comes first.

        The agent is then called again with the same message, steps and state, and `woken_by` says why.
        """
        outcome = self._outcome(saves_state=True, wait=wait_report(children, seconds))
        self._made_wait = True
        return outcome

    def fail(self, text: str, *, data: Any = None) -> Outcome:
        """Fails the task, with a reason that the client sees."""
        return self._outcome(status_update(schema.FAILED, text, data))

    def reject(self, text: str, *, data: Any = None) -> Outcome:
        """Declines the task, with a reason that the client sees."""
        return self._outcome(status_update(schema.REJECTED, text, data))

    def unavailable(self, reason: str) -> Outcome:
        """Tells the client to send its message again later. No output and no step may come before it."""
        return self._outcome(unavailable=well_formed(reason)[:1000])

    def cut_short(self, reason: str) -> Outcome:
        """Gives this attempt up. The turn runs again if it has attempts left."""
        return self._outcome(cut_short=well_formed(reason)[:1000])

    def _outcome(self, event: JsonObject | None = None, **report: Any) -> Outcome:
        self._made_outcome = True
        return Outcome(event, **report)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._request.checkpoint)

    @property
    def _steps(self) -> Steps:
        if self._used_steps is None:
            # A plain function's threads may all come here at once.
            with _FIRST_STEP:
                if self._used_steps is None:
                    old_results = OldResults(self._checkpoint.saved, message_number(self._request))
                    self._used_steps = Steps(self._attempt, old_results)
        return self._used_steps

    async def _finish_steps(self) -> None:
        if self._used_steps:
            await self._used_steps.finish()

    @property
    def _children(self) -> Children:
        return Children(self._attempt)

    def _emit(self, event: JsonObject, checkpoint: str = "", question: JsonObject | None = None) -> None:
        self._attempt.check_running()
        serialized = schema.StreamResponse(**with_well_formed_text(event)).SerializeToString()
        self._attempt.emit(serialized, checkpoint, question)

    def _append(self, text: str, *, last: bool = False) -> None:
        self._attempt.check_running()
        event = schema.StreamResponse()
        update = event.artifact_update
        update.append, update.last_chunk = True, last
        artifact = update.artifact
        artifact.artifact_id = self._output_id
        artifact.parts.add().text = text
        self._attempt.emit(event.SerializeToString())

    async def _write(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"write takes a str, not {type(text).__name__}: use add_file or add_data for other output")
        self._put_output(self._output.feed(text))
        await self._attempt.pace()

    def _put_output(self, text: str) -> None:
        if text and self._output_id is None:
            artifact_id = self._artifact_ids.take("output")
            artifact = {"artifact_id": artifact_id, "name": "output", "parts": [{"text": text}]}
            self._emit({"artifact_update": {"artifact": artifact}})
            self._output_id = artifact_id
        elif text:
            self._append(text)

    async def _send(self, event: JsonObject) -> None:
        self._emit(event)
        await self._attempt.pace()

    async def _add(self, name: str, part: JsonObject) -> None:
        artifact = {"artifact_id": self._artifact_ids.take(name), "name": name, "parts": [part]}
        await self._send({"artifact_update": {"artifact": artifact, "last_chunk": True}})

    @contextlib.contextmanager
    def _upload(self, name: str, part: JsonObject) -> Iterator[Upload]:
        """If the upload fails, the next file of its name gets its id, and so replaces what it left behind."""
        with self._artifact_ids.trying(name) as artifact_id:
            artifact = with_well_formed_text({"artifact_id": artifact_id, "name": name, "parts": [part]})
            upload = Upload(self._attempt, artifact)
            self._uploads.add(upload)
            try:
                yield upload
            finally:
                self._uploads.discard(upload)

    async def _add_file(self, name: str, part: JsonObject, content: Content | None) -> None:
        if content is None:
            return await self._add(name, part)
        with self._upload(name, part) as upload:
            await upload.send(content)

    async def _history(self, limit: int | None) -> list[JsonObject]:
        (task,) = await self._tasks(history=_ALL_MESSAGES if limit is None else limit)
        # A task that does not exist yet will begin with this turn's message.
        return list(task.get("history") or [self.message][:limit])

    async def _tasks(self, **subject: Any) -> list[JsonObject]:
        return [to_plain(task) for task in (await self._attempt.query(**with_well_formed_text(subject))).tasks]

    async def _artifacts(self, name: str) -> list[tuple[str, JsonObject]]:
        tasks = await self._tasks(artifacts_named=name)
        return [(task["id"], artifact) for task in tasks for artifact in task["artifacts"]]

    def _end(self, outcome: object) -> None:
        if outcome is None:
            if self._made_outcome:
                raise RuntimeError(
                    "the agent made an outcome but returned None: write `return turn.ask(...)` or the like"
                )
            outcome = Outcome(finished=True)
        elif isinstance(outcome, str):
            outcome = self.reply(outcome)
        if not isinstance(outcome, Outcome):
            kind = type(outcome).__name__
            raise TypeError(f"the agent returned a {kind}: return None, a str or an outcome like turn.reply(data=...)")
        if self._made_wait and "wait" not in outcome._report:
            raise RuntimeError("the agent called turn.wait and went on: write `return turn.wait(...)`")
        checkpoint = ""
        steps = self._used_steps
        if steps and "wait" in outcome._report:
            steps.warn_of_polling()
        if outcome._saves_state and (self._state is not None or steps):
            message_with_steps = message_number(self._request) if steps and steps.has_calls else None
            checkpoint = self._checkpoint.updated(self._state, message_with_steps)
            self._attempt.check_size("turn.state", len(checkpoint.encode()), "keep less in it")
        if self._memory is not None:
            memory = to_text(encode(self._memory, "turn.memory"))
            if memory != to_text(json.loads(self._request.memory or "{}")):
                self._attempt.set_memory(memory)
        # The agent may have left a file to a task or a thread that it did not wait for.
        for upload in list(self._uploads):
            upload.abandon()
        self._put_output(self._output.rest())
        if self._output_id is not None:
            self._append("", last=True)
        if outcome._event is not None:
            self._emit(outcome._event, checkpoint, outcome._question)
            self._attempt.end(**outcome._report)
        else:
            self._attempt.end(checkpoint=checkpoint, **outcome._report)
