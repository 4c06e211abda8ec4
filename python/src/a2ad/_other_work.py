"""Tells whether a turn does more than wait for its steps, in which case parking it during a pause would lose something.

Asyncio has no public way to list timers, or to see what a task waits for. Whatever cannot be seen counts as work.
"""

import asyncio
import math
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ._loop import attempt_of, context_of
from ._step_call import StepCall, running_try
from ._threads import THREAD_NAME, on_thread, program_threads

# The event loop's own threads have names that begin with this. A task waits for each of their calls.
_LOOP_THREAD_NAME = "asyncio_"


def has_other_work(call: StepCall, within: float = math.inf) -> bool:
    """`call` is between tries. A timer counts if it is due `within` this many seconds."""
    ancestors = set()
    parent = call.parent
    while parent:
        ancestors.add(parent)
        parent = parent.parent

    def is_own(work: "asyncio.Task[Any] | asyncio.Handle") -> bool:
        """What other steps have started is their own work, and the server knows whether they run."""
        inside = context_of(work).get(running_try)
        return attempt_of(work) is call.attempt and (inside is None or inside._call in ancestors)

    timers = getattr(call.loop, "_scheduled", None)
    horizon = call.loop.time() + within
    if timers is None or any(not each.cancelled() and each.when() <= horizon and is_own(each) for each in timers):
        return True
    calls = [each for each in call.attempt.step_calls.values() if each not in ancestors]
    waiting = {each.task for each in calls if not each.is_trying}
    # A branch that is in a try goes on to anything after it. If that try fails too, its own pause may park the turn.
    if any(each.is_trying and _has_own_branch(each) and each.task not in waiting for each in calls):
        return True
    waiting |= {each.task for each in calls}
    is_agents_thread = isinstance(call.branch, threading.Thread) and call.branch.name == THREAD_NAME
    for task in asyncio.all_tasks(call.loop) - waiting:
        if is_own(task) and not _waits_for_tasks(task) and not (is_agents_thread and _waits_for_thread(task)):
            return True
    threads = program_threads() - call.attempt.earlier_threads
    return any(not thread.name.startswith(_LOOP_THREAD_NAME) for thread in threads)


def _has_own_branch(call: StepCall) -> bool:
    """This is false if a task was made for the step alone, as `gather` makes one."""
    return call.branch is call.task or isinstance(call.branch, threading.Thread)


def _waits_for_tasks(task: "asyncio.Task[Any]") -> bool:
    """Recognizes `await task`, `gather`, `wait` and the end of a `TaskGroup`."""
    awaited = getattr(task, "_fut_waiter", None)
    futures = getattr(awaited, "_children", [awaited])
    for frame in _frames(task):
        place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if place == ("asyncio.taskgroups", "__aexit__"):
            return True
        if place == ("asyncio.tasks", "_wait"):
            futures = frame.f_locals.get("fs", futures)
    return all(isinstance(each, asyncio.Task) for each in futures)


def _waits_for_thread(task: "asyncio.Task[Any]") -> bool:
    return any(frame.f_code is on_thread.__code__ for frame in _frames(task))


def _frames(task: "asyncio.Task[Any]") -> Iterator[FrameType]:
    work: Any = task.get_coro()
    while frame := getattr(work, "cr_frame", None):
        yield frame
        work = work.cr_await
