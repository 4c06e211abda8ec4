"""Runs an AgentExecutor of the official SDK. The SDK is imported only when one is given."""

import asyncio
import gc
import weakref
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from . import _schema as schema
from ._attempt import Attempt, log
from ._executor_output import ExecutorOutput
from ._late_events import LateEvents, is_work_out_of_reach
from ._loop import context_of
from ._sdk_v0_3 import SdkV03
from ._sdk_v1 import SdkV1

# An executor's `cancel` has this long before its `execute` is canceled too.
_CANCEL_SECONDS = 3
# Work that outlives `execute` may be silent for this long. Whether it can still deliver is checked after each pause.
_SILENCE_SECONDS = 600
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0

# Each call of `execute` has a value of its own here, which the asyncio tasks that it starts inherit.
_execution: ContextVar[object] = ContextVar("a2ad_execution")
# The output of each task's latest turn, by the task's id. It and the late events belong to the process, since
# `a2ad.testing` makes a runner for each message.
_outputs: weakref.WeakValueDictionary[str, ExecutorOutput] = weakref.WeakValueDictionary()
_late_events = LateEvents()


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
        output = _outputs[request.task_id] = ExecutorOutput(attempt, self._sdk, self._pass_on)
        self._add_late_events(output)
        if attempt.over:
            return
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
            execution = await self._execute(context, queue)
            del queue
            output.has_returned = True
            if not attempt.over:
                await _await_late_output(output, weak_queue, execution)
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

    async def _execute(self, context: Any, queue: "_EventQueue") -> object:
        """Calls `execute`, and returns the value that marks the asyncio tasks that it has started."""
        execution = object()
        token = _execution.set(execution)
        await self._executor.execute(context, queue)
        _execution.reset(token)
        return execution

    def _pass_on(self, task_id: str, event: Any) -> None:
        """Gives an event that came after a question to the task's next turn."""
        output = _outputs.get(task_id)
        if output is not None and not output.attempt.over:
            output.add(event)
        else:
            _late_events.keep(task_id, event, len(self._sdk.encode(event)))

    def _add_late_events(self, output: ExecutorOutput) -> None:
        request = output.attempt.request
        events = _late_events.take(request.task_id)
        if is_work_out_of_reach(request):
            output.fail(
                "The executor left work running after its question, and its output is out of this worker's reach. "
                "Await that work before returning, or close the queue if it has no more output."
            )
        elif events is None:
            output.fail("The executor sent output after its question, and the worker had no room to keep it.")
        else:
            for event in events:
                output.add(event)

    async def _cancel(self, context: Any, queue: "_EventQueue") -> None:
        try:
            if context.current_task is None:
                task = schema.Task(id=context.task_id, context_id=context.context_id, status={"state": schema.WORKING})
                context.current_task = self._sdk.task(task)
            await asyncio.wait_for(self._executor.cancel(context, queue), _CANCEL_SECONDS)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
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


async def _await_late_output(output: ExecutorOutput, queue: "weakref.ref[_EventQueue]", execution: object) -> None:
    """Keeps the turn open for work that `execute` has left behind, for as long as that can reach the queue."""
    attempt = output.attempt
    has_asked = output.state in schema.ASKING
    watched: set[asyncio.Task[Any]] = set()

    def can_deliver() -> bool:
        if queue() is None:
            return False
        if not has_asked or output.state not in schema.ASKING:
            return True
        # A question does not wait for an executor that has merely stored its queue.
        tasks = _tasks_of(execution)
        for task in tasks - watched:
            task.add_done_callback(lambda _: output.changed.set())
        watched.clear()
        watched.update(tasks)
        return bool(tasks)

    if not can_deliver():
        return
    # A reference cycle can keep the queue when nothing will use it any more, which only a collection shows.
    gc.collect()
    if queue() is None:
        return
    output.hold_question()
    pause = _FIRST_PAUSE_SECONDS
    silence = 0.0
    while not attempt.over and can_deliver():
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
    if not output.late_events and not has_asked:
        _give_up(output, "ended without sending anything")


def _tasks_of(execution: object) -> set[asyncio.Task[Any]]:
    """Returns the running asyncio tasks that a call of `execute` has started, directly or through others."""
    return {task for task in asyncio.all_tasks() if context_of(task).get(_execution) is execution}


def _give_up(output: ExecutorOutput, problem: str) -> None:
    if output.state in schema.ASKING:
        output.finish()
    else:
        output.fail(f"The executor returned without a final state, and the work that it left running {problem}.")
