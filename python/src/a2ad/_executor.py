"""Runs an AgentExecutor of the official SDK. The SDK is imported only when one is given."""

import asyncio
import gc
import weakref
from importlib import import_module
from typing import Any

from . import _schema as schema
from ._attempt import Attempt, log
from ._events import status_update
from ._executor_output import ExecutorOutput
from ._sdk_v0_3 import SdkV03
from ._sdk_v1 import SdkV1

# An executor's `cancel` has this long before its `execute` is canceled too.
_CANCEL_SECONDS = 3
# Work that outlives `execute` may be silent for this long. Whether it can still deliver is checked after each pause.
_SILENCE_SECONDS = 600
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0


class ExecutorRunner:
    def __init__(self, executor: Any) -> None:
        self._executor = executor
        types = import_module("a2a.types")
        self._sdk = SdkV1(types) if hasattr(types.Task, "DESCRIPTOR") else SdkV03(types)
        self._request_context = import_module("a2a.server.agent_execution").RequestContext
        self._call_context = import_module("a2a.server.context").ServerCallContext
        import_module("a2a.auth.user").User.register(_Caller)
        self._cancels: set[asyncio.Task[None]] = set()

    async def __call__(self, attempt: Attempt) -> None:
        request = attempt.request
        related = (await attempt.query(referenced_tasks=True)).tasks if request.message.reference_task_ids else ()
        context = self._request_context(
            request=self._sdk.request(request),
            task_id=request.task_id,
            context_id=request.message.context_id,
            task=self._sdk.current_task(request) if request.HasField("task") else None,
            related_tasks=[self._sdk.task(task) for task in related],
            call_context=self._call_context(
                user=_Caller(request.caller),
                # Protobuf's containers are slow to iterate, even when they are empty.
                requested_extensions=set(request.extensions or ()),
                state={"headers": dict(request.trace or ())},
            ),
        )
        output = ExecutorOutput(attempt, self._sdk)
        queue = _EventQueue(output)
        loop = asyncio.get_running_loop()

        def on_release(_: object) -> None:
            # Any thread may drop the last reference.
            if output.has_returned and not attempt.over:
                loop.call_soon_threadsafe(output.changed.set)

        weak_queue = weakref.ref(queue, on_release)
        cancel_execute = attempt.interrupt

        def interrupt() -> None:
            if attempt.stop_reason != "canceled":
                cancel_execute()
                return
            # The SDK's own server also calls `cancel` while `execute` still runs.
            cancel = asyncio.create_task(self._cancel(context, weak_queue() or _EventQueue(output)))
            self._cancels.add(cancel)
            cancel.add_done_callback(self._cancels.discard)
            cancel.add_done_callback(lambda _: cancel_execute())

        attempt.interrupt = interrupt
        try:
            await self._executor.execute(context, queue)
            del queue
            output.has_returned = True
            if not attempt.over and output.state not in schema.ASKING:
                await _await_late_output(output, weak_queue)
        except Exception as error:
            attempt.refusal = self._sdk.refusal(error)
            # The server of SDK 1.x fails a task whose follow-up is refused, and that of 0.3 lets it wait on.
            if isinstance(self._sdk, SdkV1) and request.HasField("task"):
                output.accept()
            raise
        finally:
            # This breaks a reference cycle, which would leave every turn to the garbage collector.
            attempt.interrupt = cancel_execute
            output.close()
        output.finish()

    async def _cancel(self, context: Any, queue: "_EventQueue") -> None:
        try:
            if context.current_task is None:
                task = schema.Task(id=context.task_id, context_id=context.context_id, status={"state": schema.WORKING})
                context.current_task = self._sdk.task(task)
            await asyncio.wait_for(self._executor.cancel(context, queue), _CANCEL_SECONDS)
        except Exception as error:
            log.warning("task %s is canceled, though the executor's cancel raised %r", context.task_id, error)


class _Caller:
    """The SDK's `User`."""

    def __init__(self, name: str) -> None:
        self.is_authenticated = name != "anonymous"
        self.user_name = name if self.is_authenticated else ""


class _EventQueue:
    """The side of the SDK's `EventQueue` that an executor uses."""

    def __init__(self, output: ExecutorOutput) -> None:
        self._output = output

    async def enqueue_event(self, event: Any) -> None:
        self._output.add(event)
        await self._output.attempt.pace()

    async def close(self, immediate: bool = False) -> None:
        """Ends the turn if `execute` has returned or asked a question. Otherwise its return will."""
        if self._output.has_returned or self._output.state == schema.INPUT_REQUIRED:
            self._output.finish()

    def is_closed(self) -> bool:
        return self._output.attempt.over


async def _await_late_output(output: ExecutorOutput, queue: "weakref.ref[_EventQueue]") -> None:
    """Keeps the turn open for work that `execute` has left behind, for as long as that can reach the queue."""
    attempt = output.attempt
    # A reference cycle can keep the queue when nothing will use it any more, which only a collection shows.
    if queue() is not None:
        gc.collect()
    if queue() is None:
        return
    pause = _FIRST_PAUSE_SECONDS
    silence = 0.0
    while queue() is not None and not attempt.over:
        output.changed.clear()
        try:
            await asyncio.wait_for(output.changed.wait(), pause)
            silence = 0
        except asyncio.TimeoutError:
            silence += pause
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            if silence >= _SILENCE_SECONDS:
                _give_up(output, f"has sent nothing for {_SILENCE_SECONDS // 60} minutes")
            gc.collect()
    if not output.late_events:
        _give_up(output, "ended without sending anything")


def _give_up(output: ExecutorOutput, problem: str) -> None:
    text = f"The executor returned without a final state, and the work that it left running {problem}."
    output.attempt.emit(schema.StreamResponse(**status_update(schema.FAILED, text, None)).SerializeToString())
    output.attempt.end()
