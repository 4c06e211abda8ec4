"""Runs the worker's event loop, which no turn may end, and tells which turn a piece of its work belongs to."""

import asyncio
import gc
import inspect
import traceback
import weakref
from collections.abc import Callable, Coroutine, Iterable
from contextvars import Context, ContextVar
from types import FrameType
from typing import Any, TypeAlias, TypeVar

from ._attempt import Attempt, log
from ._signals import is_ctrl_c, may_raise_on_signal

T = TypeVar("T")
OnExit: TypeAlias = Callable[[Attempt, BaseException], None]

# A turn's tasks, callbacks and threads inherit this. It is weak, since they may outlive the turn by far.
current_attempt: ContextVar["weakref.ref[Attempt]"] = ContextVar("a2ad_attempt")


def run_loop(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, T], on_exit: OnExit) -> T:
    """Like `asyncio.run`, but it outlasts a SystemExit or a KeyboardInterrupt that a task or a callback raises.

    `on_exit` is called if a running turn's callback raises one of those two, since no code of the turn can catch it.
    """
    asyncio.set_event_loop(loop)
    try:
        return _complete(loop, main, on_exit)
    finally:
        try:
            _complete(loop, _clean_up(), on_exit)
        finally:
            asyncio.set_event_loop(None)
            loop.close()


def _complete(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T], on_exit: OnExit) -> T:
    task = loop.create_task(work)
    while not task.done():
        try:
            loop.run_until_complete(task)
        except (SystemExit, KeyboardInterrupt) as error:
            if is_ctrl_c(error) or not _contain(error, on_exit):
                raise
    return task.result()


def _contain(error: BaseException, on_exit: OnExit) -> bool:
    """Deals with an exit that asyncio has let out of the loop. Returns false if a signal may have raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame in frames):
        # The task has kept the exception, and whoever awaits it gets it like any other.
        log.warning("a2ad worker: an asyncio task raised %r, and the worker goes on", error)
    elif may_raise_on_signal():
        return False
    elif (attempt := attempt_of(callback_in(frames))) and not attempt.over:
        on_exit(attempt, error)
    else:
        log.error("a2ad worker: a callback raised %r, and the worker goes on", error, exc_info=error)
    return True


async def _clean_up() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    loop = asyncio.get_running_loop()
    await loop.shutdown_asyncgens()
    await loop.shutdown_default_executor()


def callback_in(frames: Iterable[FrameType]) -> asyncio.Handle | None:
    """Returns the callback that the loop is running in these frames. A native loop, such as uvloop, shows none."""
    owners = (each.f_locals.get("self") for each in frames if each.f_globals.get("__name__") == "asyncio.events")
    return next((owner for owner in owners if isinstance(owner, asyncio.Handle)), None)


def attempt_of(work: "asyncio.Task[Any] | asyncio.Handle | None") -> Attempt | None:
    """Returns the turn that has started a task or a callback, directly or through others."""
    reference = None if work is None else context_of(work).get(current_attempt)
    return reference() if reference else None


def context_of(work: "asyncio.Task[Any] | asyncio.Handle") -> Context:
    if get_context := getattr(work, "get_context", None):
        context: Context = get_context()
        return context
    # Before Python 3.12, only the garbage collector shows the context.
    return next((each for each in gc.get_referents(work) if isinstance(each, Context)), Context())
