"""What an agent that is a function can do in its turn."""

import asyncio
import concurrent.futures
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast, overload

from . import _schema as schema
from ._attempt import Attempt
from ._base_turn import BaseTurn
from ._branches import branch_path, name_branches
from ._children import Child
from ._digest import note_own_package
from ._events import data_part, metadata_update, status_update
from ._files import Content, file_part, may_block
from ._identity import current_branch
from ._invocation import Invocation
from ._schema import JsonObject
from ._step import Step
from ._threads import call, is_async, program_threads

T = TypeVar("T")
P = ParamSpec("P")
Method = TypeVar("Method", bound=Callable[..., Any])


def _must_be_awaited(method: Method) -> Method:
    """Records each call's coroutine, so that one that never started can fail the turn."""

    @wraps(method)
    def record(turn: "Turn", /, *args: Any, **kwargs: Any) -> Any:
        work, calls = method(turn, *args, **kwargs), turn._calls
        if calls and calls[-1].cr_frame is None:
            calls[-1] = work
        else:
            calls.append(work)
        return work

    # Libraries that take a callback ask whether it is a coroutine function. Python 3.12 added the way to say so.
    return cast(Method, getattr(inspect, "markcoroutinefunction", lambda function: function)(record))


class Turn(BaseTurn):
    """One run of a coroutine for one message. Calls that emit return once their event is queued."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        # This holds the coroutines of all the agent's unfinished calls, and of some finished ones.
        self._calls: list[Any] = []

    @_must_be_awaited
    async def write(self, text: str) -> None:
        """Streams text into this turn's artifact, which is named `output`."""
        await self._write(text)

    @_must_be_awaited
    async def add_file(
        self, name: str, content: Content | None = None, *, url: str | None = None, media_type: str | None = None
    ) -> None:
        """Adds an artifact that holds one file. The media type is guessed from the name unless it is given.

        `content` is bytes, a `Path`, a binary file, or a plain or async iterable of bytes, and is sent in chunks.
        Whatever may block is read on a thread. If reading raises, so does this, and no part of the file stays.
        """
        await self._add_file(name, file_part(name, content, url, media_type), content)

    @_must_be_awaited
    async def add_data(self, data: Any, *, name: str = "data") -> None:
        """Adds an artifact that holds one JSON value."""
        await self._add(name, data_part(data))

    @_must_be_awaited
    async def progress(self, text: str | None = None, *, data: Any = None) -> None:
        """Reports what the agent is doing. With no arguments, it only makes the task exist."""
        await self._send(status_update(schema.WORKING, text, data))

    @_must_be_awaited
    async def set_metadata(self, metadata: JsonObject) -> None:
        """Merges these keys into the task's metadata."""
        await self._send(metadata_update(metadata))

    @_must_be_awaited
    async def history(self, limit: int | None = None) -> list[JsonObject]:
        """Returns the task's messages, oldest first: all of them, or the last `limit`."""
        return await self._history(limit)

    @_must_be_awaited
    async def references(self) -> list[JsonObject]:
        """Returns the tasks that the message refers to."""
        return await self._tasks(referenced_tasks=True)

    @_must_be_awaited
    async def context(self, limit: int = 50) -> list[JsonObject]:
        """Returns the context's other tasks, newest status first."""
        return await self._tasks(context_tasks=limit)

    @_must_be_awaited
    async def find_task(self, task_id: str) -> JsonObject | None:
        """Returns one of the caller's tasks with this agent, or None."""
        return next(iter(await self._tasks(task_id=task_id)), None)

    @_must_be_awaited
    async def artifacts_named(self, name: str) -> list[tuple[str, JsonObject]]:
        """Returns the artifacts of this name in the context's other tasks, newest first, each after its task's id."""
        return await self._artifacts(name)

    @overload
    async def step(
        self, name: str | Step, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def step(self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    @_must_be_awaited
    def step(self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function and stores its result or error, so that a rerun or a wake gets that without the call.

        A rerun finds the step by its name and arguments. A crash inside the call repeats it, under the same
        `a2ad.current_step().idempotency_key`. The client's next message starts with no steps. A plain function runs on
        a thread. For retries, a timeout or a key, pass an `a2ad.Step` in place of the name.
        """
        # This is read now, since `gather` and `wait_for` run the coroutine in a task of its own.
        branch = current_branch()
        path = branch_path()

        async def step() -> Any:
            invocation = Invocation(self._steps, name, function, args, kwargs, branch, path)
            await invocation.run()
            return invocation.outcome()

        return step()

    @_must_be_awaited
    async def add_usage(self, *, model: str, input_tokens: int = 0, output_tokens: int = 0) -> None:
        """Records the tokens of one call to a model, for the step that is running or else for the turn."""
        await self._steps.add_usage(model, input_tokens, output_tokens)

    @_must_be_awaited
    async def call(self, key: str, agent: str, message: str | JsonObject, *, detached: bool = False) -> None:
        """Sends text or a Message to another agent of the server, whose task becomes this task's child named `key`.

        It does nothing if the task has made the same call before, and fails the task if the key names a different
        call. Unlike a step's name, a key stays used when the client sends another message. A call that is not allowed
        fails the task too. A child is canceled when its parent ends, unless it is `detached`.
        """
        await self._children.call(key, agent, message, detached)

    @_must_be_awaited
    async def await_child(self, key: str) -> Child:
        """Returns a child once it has ended or asks a question. For a long wait, return `turn.wait(...)` instead."""
        return await self._children.settled(key)

    @_must_be_awaited
    async def children(self) -> dict[str, Child]:
        """Returns the task's children as they are now, in the order of their keys."""
        return await self._children.read()

    @_must_be_awaited
    async def answer_child(self, key: str, message: str | JsonObject) -> None:
        """Answers a child's question. It does nothing if the child is not asking, or an earlier attempt did this.

        A dict with a `messageId` counts once: the child does not take the same id and content again.
        """
        await self._children.answer(key, message)

    @_must_be_awaited
    async def retry_child(self, key: str) -> str:
        """Makes a new child that goes on from the failed step of one that has ended without succeeding.

        It returns the new child's key: `pay#a2ad-retry-1` for `pay`, and `pay#a2ad-retry-2` for that.
        A repeat does nothing.
        """
        return await self._children.retry(key)

    async def _check_awaited(self) -> None:
        # A call that was handed to an asyncio task may need a few iterations of the loop to start or be canceled.
        for _ in range(4):
            forgotten = [work for work in self._calls if inspect.getcoroutinestate(work) == inspect.CORO_CREATED]
            if not forgotten:
                return
            await asyncio.sleep(0)
        for work in forgotten:
            work.close()
        name = forgotten[0].__name__
        raise RuntimeError(f"the agent called turn.{name} and never awaited it: write `await turn.{name}(...)`")


class BlockingTurn(BaseTurn):
    """The turn of a plain function. It has the methods of `Turn`, which are called without `await`.

    A thread cannot be canceled. Instead, these methods raise `asyncio.CancelledError` once the turn is stopped.
    """

    def write(self, text: str) -> None:
        """See `Turn.write`."""
        self._block_on(self._write(text))

    def add_file(
        self, name: str, content: Content | None = None, *, url: str | None = None, media_type: str | None = None
    ) -> None:
        """See `Turn.add_file`. Whatever may block is read on the calling thread."""
        part = file_part(name, content, url, media_type)
        if may_block(content):
            with self._upload(name, part) as upload:
                upload.send_blocking(content, self._block_on)
        else:
            self._block_on(self._add_file(name, part, content))

    def add_data(self, data: Any, *, name: str = "data") -> None:
        """See `Turn.add_data`."""
        self._block_on(self._add(name, data_part(data)))

    def progress(self, text: str | None = None, *, data: Any = None) -> None:
        """See `Turn.progress`."""
        self._block_on(self._send(status_update(schema.WORKING, text, data)))

    def set_metadata(self, metadata: JsonObject) -> None:
        """See `Turn.set_metadata`."""
        self._block_on(self._send(metadata_update(metadata)))

    def history(self, limit: int | None = None) -> list[JsonObject]:
        """See `Turn.history`."""
        return self._block_on(self._history(limit))

    def references(self) -> list[JsonObject]:
        """See `Turn.references`."""
        return self._block_on(self._tasks(referenced_tasks=True))

    def context(self, limit: int = 50) -> list[JsonObject]:
        """See `Turn.context`."""
        return self._block_on(self._tasks(context_tasks=limit))

    def find_task(self, task_id: str) -> JsonObject | None:
        """See `Turn.find_task`."""
        return next(iter(self._block_on(self._tasks(task_id=task_id))), None)

    def artifacts_named(self, name: str) -> list[tuple[str, JsonObject]]:
        """See `Turn.artifacts_named`."""
        return self._block_on(self._artifacts(name))

    @overload
    def step(
        self, name: str | Step, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    def step(self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def step(self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """See `Turn.step`. A plain function runs on the calling thread, unless the step has a timeout."""
        invocation = Invocation(self._steps, name, function, args, kwargs, current_branch(), branch_path())
        invocation.run_blocking(self._block_on)
        return invocation.outcome()

    def add_usage(self, *, model: str, input_tokens: int = 0, output_tokens: int = 0) -> None:
        """See `Turn.add_usage`."""
        self._block_on(self._steps.add_usage(model, input_tokens, output_tokens))

    def call(self, key: str, agent: str, message: str | JsonObject, *, detached: bool = False) -> None:
        """See `Turn.call`."""
        self._block_on(self._children.call(key, agent, message, detached))

    def await_child(self, key: str) -> Child:
        """See `Turn.await_child`."""
        return self._block_on(self._children.settled(key))

    def children(self) -> dict[str, Child]:
        """See `Turn.children`."""
        return self._block_on(self._children.read())

    def answer_child(self, key: str, message: str | JsonObject) -> None:
        """See `Turn.answer_child`."""
        self._block_on(self._children.answer(key, message))

    def retry_child(self, key: str) -> str:
        """See `Turn.retry_child`."""
        return self._block_on(self._children.retry(key))

    def _block_on(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError(self.stop_reason) from None


def function_runner(function: Callable[[Any], Any]) -> Callable[[Attempt], Awaitable[None]]:
    # A decorator may hide a coroutine function behind a plain one.
    is_coroutine = is_async(function) or is_async(inspect.unwrap(function))
    note_own_package(function)

    async def run(attempt: Attempt) -> None:
        attempt.agent = function
        attempt.earlier_threads = program_threads()
        name_branches()
        turn = Turn(attempt) if is_coroutine else BlockingTurn(attempt)
        try:
            outcome = function(turn) if is_coroutine else call(function, turn)
            if inspect.isawaitable(outcome):
                outcome = await outcome
            if isinstance(turn, Turn):
                await turn._check_awaited()
        except (Exception, SystemExit, asyncio.CancelledError):
            await turn._finish_steps()
            raise
        await turn._finish_steps()
        turn._end(outcome)

    return run
