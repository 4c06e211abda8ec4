"""Runs one function as a step: on the event loop, on a new thread, or on the thread of a plain agent."""

import asyncio
import contextlib
import contextvars
import inspect
import json
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from typing import Any, NoReturn

from ._callee import Callee
from ._http_errors import buffer_body, is_http_error
from ._identity import Identity
from ._other_work import has_other_work
from ._private_json import decode, encode, to_text
from ._result_classes import result_classes
from ._schema import JsonObject, Proto
from ._step import Step, begin_fields, is_retryable, retry_after, seconds_of
from ._step_call import CurrentStep, StepCall, running_try
from ._step_errors import restore_error, store_error
from ._step_input import describe_input
from ._steps import Steps
from ._threads import ThreadCall, is_async, on_thread

# These end a try without an outcome. Any other exception is the try's outcome.
_INTERRUPTIONS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt)

_step_named = lru_cache(maxsize=1024)(Step)


class Invocation:
    """After `run` or `run_blocking`, `outcome` returns the step's result or raises its error."""

    _call: StepCall

    def __init__(
        self,
        steps: Steps,
        name: str | Step,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: JsonObject,
        branch: object,
        path: str,
    ) -> None:
        """Raises if the step can be seen to be wrong before its call is made."""
        self._branch = branch
        self._step = step = _checked_step(name, function)
        steps.attempt.check_running()
        self._steps = steps
        self._function = partial(function, *args, **kwargs)
        self._is_async = is_async(function)
        self._callee = callee = Callee(function, args, kwargs)
        self._classes = result_classes(callee)
        self._result: Any = None
        self._error: BaseException | None = None
        self._thread: ThreadCall | None = None
        # This is the thread of a try that has timed out.
        self._overdue: ThreadCall | None = None
        self._identity: Identity | None = None
        self._is_old, self._old_result = steps.old_results.take(step.name)
        if self._is_old:
            return
        # A decorator may change the result, so its function's annotation proves nothing.
        if self._classes.unstorable and not callee.is_decorated:
            raise TypeError(
                f"step {step.name!r} was not run, since its function's return annotation holds "
                f"{self._classes.unstorable.__name__}, which cannot be stored: "
                "return plain values, a dataclass or a Pydantic model in its place"
            )
        self._enclosing = steps.enclosing_try()
        self._fields: JsonObject = begin_fields(step) | {"input": describe_input(callee)}
        repeats = self._enclosing._repeats if self._enclosing else steps.repeats
        try:
            self._identity = identity = Identity(step.name, callee, repeats, steps.surroundings, path)
        except Exception:
            # A call with a key needs its arguments only to find a step from before it had one.
            if step.key is None:
                raise
        else:
            self._fields |= {name: getattr(identity, name) for name in ("fingerprint", "hints", "firm_hints")}

    def outcome(self) -> Any:
        if self._error is not None:
            self._steps.attempt.step_errors[id(self._error)] = (self._error, self._call.number)
            raise self._error
        return self._result

    async def run(self) -> None:
        try:
            await self._run_tries()
        except asyncio.CancelledError:
            if self._identity:
                self._identity.withdraw()
            raise

    async def _run_tries(self) -> None:
        current = await self._begin()
        while current:
            token = running_try.set(current)
            try:
                work = self._try()
                ending = self._returned(await (work if self._step.timeout is None else self._in_time(work, current)))
            except _INTERRUPTIONS:
                self._leave()
                raise
            except BaseException as error:
                ending = self._raised(error, current._has_timed_out or is_retryable(self._step, error))
            finally:
                _reset(token)
            current = await self._end(ending)

    def run_blocking(self, block_on: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        """Calls a plain function on this thread, unless it has a timeout, for which this thread must stay free."""
        if self._is_async or self._step.timeout is not None:
            block_on(self.run())
            return
        current = block_on(self._begin())
        while current:
            token = running_try.set(current)
            try:
                result = self._function()
                ending = self._returned(block_on(_awaited(result)) if inspect.isawaitable(result) else result)
            except _INTERRUPTIONS:
                if not self._steps.attempt.over:
                    self._call.loop.call_soon_threadsafe(self._call.abandon)
                raise
            except BaseException as error:
                if is_http_error(error):
                    buffer_body(error)
                ending = self._raised(error, is_retryable(self._step, error))
            finally:
                running_try.reset(token)
            current = block_on(self._end(ending))

    async def _begin(self) -> CurrentStep | None:
        if self._is_old:
            self._result = self._read(self._old_result)
            return None
        if self._step.key is None and self._identity and (cls := self._identity.confusable_class(self._branch)):
            self._break_off(
                f"step {self._step.name!r} was not run, since only a library's {cls.__name__} tells it from "
                "the call of another branch, and a rerun could swap their results: "
                f"say which call it is, as in a2ad.Step({self._step.name!r}, key=order_id)"
            )
        self._call = self._steps.open(self._fields, self._enclosing, self._branch)
        return self._follow(await self._call.next())

    async def _end(self, ending: JsonObject) -> CurrentStep | None:
        call = self._call
        call.is_trying = False
        call.task = asyncio.current_task()
        if ending.get("is_retryable") and self._step.attempts > 1:
            ending["keeps_turn"] = has_other_work(call)
        overdue = self._overdue if self._step.limit else None
        self._overdue = None
        call.end_try(**ending, is_still_running=overdue is not None)
        if overdue:
            overdue.when_done(lambda _: call.report_stopped())
        if not self._steps.may_try(self._call.parent):
            self._call.abandon()
        return self._follow(await self._call.next())

    def _follow(self, reply: CurrentStep | Proto) -> CurrentStep | None:
        """Returns the next try, or None once the outcome is known."""
        if isinstance(reply, CurrentStep):
            self._steps.has_tried = True
            return reply
        if reply.HasField("output"):
            self._result = self._read(json.loads(reply.output))
        elif reply.HasField("error"):
            self._steps.replayed_error = self._step.name
            self._error = restore_error(reply.error, self._callee.closure().values())
        return None

    def _read(self, stored: Any) -> Any:
        try:
            return decode(stored, self._classes)
        except Exception as error:
            # An agent that caught this would take the step for one that has failed, and might make its call again.
            self._break_off(f"step {self._step.name!r} has finished, but its stored result cannot be read: {error!r}")

    def _break_off(self, problem: str) -> NoReturn:
        """Fails the turn in a way that the agent cannot catch."""
        self._steps.attempt.break_off(self._steps.attempt, RuntimeError(problem))
        raise asyncio.CancelledError("failed") from None

    async def _try(self) -> Any:
        try:
            return await self._call_function()
        except Exception as error:
            if is_http_error(error):
                await on_thread(partial(buffer_body, error))
            raise

    async def _call_function(self) -> Any:
        if self._is_async:
            return await self._function()
        self._thread = ThreadCall(self._function)
        await self._thread.done.wait()
        thread, self._thread = self._thread, None
        result = thread.outcome()
        return await result if inspect.isawaitable(result) else result

    async def _in_time(self, work: Awaitable[Any], current: CurrentStep) -> Any:
        """Cancels a coroutine that takes too long. A thread runs on, and what it returns is dropped."""
        task = asyncio.current_task()
        assert task
        assert self._step.timeout is not None
        seconds = seconds_of(self._step.timeout)

        def expire() -> None:
            # A thread may have finished in time while the loop was busy.
            if not (self._thread and self._thread.done.is_set() and not inspect.isawaitable(self._thread.result)):
                current._has_timed_out = True
                task.cancel()

        # With no context, this is not taken for one of the turn's own timers.
        timer = self._call.loop.call_later(seconds, expire, context=contextvars.Context())
        # Python 3.10 does not count the requests to cancel a task.
        cancelling = getattr(task, "cancelling", lambda: 0)
        earlier_requests = cancelling()
        try:
            return await work
        except asyncio.CancelledError:
            if not current._has_timed_out or cancelling() > earlier_requests + 1 or self._steps.attempt.over:
                raise
            self._overdue = self._thread
            self._thread = None
            raise TimeoutError(f"step {self._step.name!r} took longer than {seconds:g} s") from None
        finally:
            timer.cancel()
            if current._has_timed_out and hasattr(task, "uncancel"):
                task.uncancel()

    def _leave(self) -> None:
        """Gives the call up. A thread cannot be stopped, so its outcome is still recorded when it comes."""
        if self._thread is None:
            self._call.abandon()
        else:
            self._call.leave()
            self._thread.when_done(self._record_late)

    def _record_late(self, thread: ThreadCall) -> None:
        if inspect.iscoroutine(thread.result):
            thread.result.close()
        elif thread.failure is None:
            if not inspect.isawaitable(thread.result):
                self._call.end_try(**self._returned(thread.result))
        elif not isinstance(thread.failure, _INTERRUPTIONS):
            self._call.end_try(**self._raised(thread.failure, is_retryable(self._step, thread.failure)))
        self._call.abandon()

    def _returned(self, result: Any) -> JsonObject:
        """The call has been made, so a result that cannot be stored is an error that no try follows."""
        what = f"the result of step {self._step.name!r}"
        try:
            stored = encode(result, what, self._classes)
            output = to_text(stored)
            size = len(output) if output.isascii() else len(output.encode())
            self._steps.attempt.check_size(what, size, "return less, such as an id in place of a document")
            # The first run gets what a rerun would, and so takes the same path.
            self._result = decode(stored, self._classes)
        except Exception as error:
            return self._raised(error, may_retry=False)
        self._error = None
        return {"output": output, "hints": self._hints()}

    def _raised(self, error: BaseException, may_retry: bool) -> JsonObject:
        self._error = error
        return {
            "error": store_error(error, self._steps.attempt.size_limit),
            "is_retryable": may_retry,
            "retry_after_seconds": retry_after(error) if may_retry else 0,
            "hints": self._hints(),
        }

    def _hints(self) -> list[str]:
        return self._identity.hints_after_try() if self._identity else []


def _checked_step(name: object, function: object) -> Step:
    if not isinstance(name, str | Step):
        raise TypeError('a step needs a name before its function, as in turn.step("charge", charge)')
    step = name if isinstance(name, Step) else _step_named(name)
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise TypeError(
            f"step {step.name!r} needs a function, not the result of a call: "
            'write turn.step("charge", charge, card) instead of turn.step("charge", charge(card))'
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"the function of step {step.name!r} is a generator: collect what it yields, and return that")
    return step


def _reset(token: Any) -> None:
    # A coroutine that is collected is closed in another context than its own.
    with contextlib.suppress(ValueError):
        running_try.reset(token)


async def _awaited(work: Awaitable[Any]) -> Any:
    return await work
