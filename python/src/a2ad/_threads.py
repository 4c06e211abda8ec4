"""Calls blocking functions from the event loop."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable
from typing import Any

from ._attempt import Attempt, log
from ._loop import current_attempt

_ROOM_SECONDS = 5.0
# The names of the package's own threads begin with this.
THREAD_NAME = "a2ad"


def program_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if not thread.name.startswith(THREAD_NAME)}


class TurnThreads:
    """Counts the threads of a worker's turns. The server frees a stopped turn's slot, but its threads run on."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._counts: dict[Attempt, int] = {}
        self._ended = asyncio.Event()

    def count(self, attempt: Attempt, change: int) -> None:
        if count := self._counts.pop(attempt, 0) + change:
            self._counts[attempt] = count
        else:
            self._ended.set()

    def is_full(self) -> bool:
        """Says whether more turns than there are slots have left a thread behind.

        Running turns do not count, since one that awaits a child would keep that child from starting.
        """
        return len(self._counts) > self._slots and sum(attempt.over for attempt in self._counts) > self._slots

    async def wait_for_room(self) -> None:
        """Holds a new turn back for a while. It must run in the end, since the threads may never end."""
        try:
            await asyncio.wait_for(self._until_room(), _ROOM_SECONDS)
        except asyncio.TimeoutError:
            log.warning("a2ad worker: the threads of stopped turns do not end: give blocking calls a timeout")

    async def _until_room(self) -> None:
        while self.is_full():
            self._ended.clear()
            await self._ended.wait()


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a coroutine function on the loop, or any other function on a thread."""
    if is_async(function):
        return await function(*args, **kwargs)
    result = await on_thread(lambda: function(*args, **kwargs))
    return await result if inspect.isawaitable(result) else result


async def on_thread(function: Callable[[], Any]) -> Any:
    thread = ThreadCall(function)
    await thread.done.wait()
    return thread.outcome()


class ThreadCall:
    """Runs a function on a new daemon thread.

    A thread cannot be canceled. In a pool, one whose turn was stopped would hold up later turns and the process's exit.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self.done = asyncio.Event()
        self.result: Any = None
        self.failure: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._on_done: Callable[[ThreadCall], None] | None = None
        reference = current_attempt.get(None)
        self._attempt = reference() if reference else None
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._work, function), name=THREAD_NAME, daemon=True).start()
        if self._attempt:
            self._attempt.count_thread(self._attempt, 1)

    def outcome(self) -> Any:
        if self.failure is not None:
            raise self.failure
        return self.result

    def when_done(self, callback: Callable[["ThreadCall"], None]) -> None:
        if self.done.is_set():
            callback(self)
        else:
            self._on_done = callback

    def _work(self, function: Callable[[], Any]) -> None:
        try:
            self.result = function()
        except BaseException as error:
            self.failure = error
        # The loop is closed if the worker has ended meanwhile.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        self.done.set()
        if self._attempt:
            self._attempt.count_thread(self._attempt, -1)
        if self._on_done:
            self._on_done(self)
