"""Ends the process when its threads or its event loop would keep it alive for ever."""

import atexit
import contextlib
import os
import sys
import threading
import time
from typing import NoReturn

from ._attempt import log
from ._stack_dump import dump_stacks_and_exit_after

_THREADS_SECONDS = 5.0
_EXIT_SECONDS = 30.0

# The thread that runs the `atexit` handlers holds this, so that no other runs them too.
_exiting = threading.RLock()


def bound_exit(status: int) -> None:
    """Limits how long the interpreter waits for other threads. The time begins when the main program has ended."""
    began = threading.Event()
    pid = os.getpid()

    def begin() -> None:
        if os.getpid() == pid:
            _prepare_exit()
            began.set()

    def watch() -> None:
        began.wait()
        time.sleep(_THREADS_SECONDS)
        if _exiting.acquire(blocking=False):
            others = [each for each in threading.enumerate() if each is not threading.main_thread()]
            names = ", ".join(each.name for each in others if not each.daemon)
            log.warning("a2ad worker: exiting without waiting any longer for these threads: %s", names)
            # The interpreter sets this attribute when the program ends with an exception.
            _run_handlers_and_exit(1 if hasattr(sys, "last_value") else status)

    threading.Thread(target=watch, name="a2ad-exit", daemon=True).start()
    # Only this hook runs before the interpreter joins threads. Those of `atexit` run afterwards.
    threading._register_atexit(begin)  # type: ignore[attr-defined]


def exit_now(status: int) -> NoReturn:
    """Ends the process from any thread, after its `atexit` handlers."""
    _exiting.acquire()
    _prepare_exit()
    _run_handlers_and_exit(status)


def _prepare_exit() -> None:
    # The handler that is registered last runs first.
    atexit.register(_exiting.acquire)
    # A handler may hang too.
    dump_stacks_and_exit_after(_EXIT_SECONDS)


def _run_handlers_and_exit(status: int) -> NoReturn:
    try:
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)
