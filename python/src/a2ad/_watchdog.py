"""A thread that notices when the event loop is blocked, or when no Python code can run at all."""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from ._attempt import Attempt, log
from ._loop import attempt_of, callback_in

_TICK_SECONDS = 0.5
# The loop counts as stalled once one task or callback has held it for this long.
STALL_SECONDS = 5.0


@contextlib.contextmanager
def watching(loop: asyncio.AbstractEventLoop, on_stall: Callable[[Attempt | None, float], None]) -> Iterator[None]:
    """Watches a loop that runs on the calling thread.

    During a stall, another thread calls `on_stall` again and again, with the turn that causes it and its seconds.
    """
    ended = threading.Event()
    watch = _LoopWatch(loop, on_stall)

    def run() -> None:
        ticked_at = time.monotonic()
        while not ended.wait(_TICK_SECONDS):
            if (gap := time.monotonic() - ticked_at) > STALL_SECONDS:
                log.warning(
                    "a2ad worker: no Python code could run for %.0f s, since a native call held the interpreter's "
                    "lock or the process was paused: make such a call in another process, or raise --lease",
                    gap,
                )
            watch.tick()
            ticked_at = time.monotonic()

    thread = threading.Thread(target=run, name="a2ad-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class _LoopWatch:
    def __init__(self, loop: asyncio.AbstractEventLoop, on_stall: Callable[[Attempt | None, float], None]) -> None:
        self._loop = loop
        self._on_stall = on_stall
        self._thread_id = threading.get_ident()
        self._answered = threading.Event()
        self._answered.set()
        # The task or the callback that held the loop at the last tick.
        self._holder: object = None
        # Ticks are counted instead of time, so that a pause of the whole process does not count.
        self._seconds = 0.0

    def tick(self) -> None:
        if self._answered.is_set():
            self._holder = None
            self._seconds = 0
            self._answered.clear()
            # The loop is closed if the worker has ended meanwhile.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._answered.set)
            return
        frame = sys._current_frames()[self._thread_id]
        holder = asyncio.current_task(self._loop) or callback_in(each for each, _ in traceback.walk_stack(frame))
        if holder is not self._holder:
            self._holder = holder
            self._seconds = 0
        was_stalled = self._seconds >= STALL_SECONDS
        self._seconds += _TICK_SECONDS
        if self._seconds < STALL_SECONDS:
            return
        attempt = attempt_of(holder)
        if not was_stalled:
            log.warning(
                "a2ad worker: %s has blocked the event loop for %g s, and no other turn can run: "
                "make this call with asyncio.to_thread\n%s",
                f"task {attempt.request.task_id}" if attempt else "the agent",
                self._seconds,
                "".join(traceback.format_stack(frame)).rstrip(),
            )
        self._on_stall(attempt, self._seconds)
