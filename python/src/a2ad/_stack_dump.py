"""The process's one timer that prints every thread's stack. It is native, and works while no Python code can run."""

import faulthandler
import os
import threading

_STDERR = 2

# This is held to set the timer, and during a fork.
_lock = threading.RLock()
_is_set = False
_is_exiting = False


def dump_stacks_after(seconds: float | None) -> None:
    """Sets the timer anew, or cancels it."""
    global _is_set
    with _lock:
        if _is_exiting:
            return
        if seconds is not None:
            faulthandler.dump_traceback_later(seconds, file=_STDERR)
        elif _is_set:
            faulthandler.cancel_dump_traceback_later()
        _is_set = seconds is not None


def dump_stacks_and_exit_after(seconds: float) -> None:
    """Sets the timer for good. The exit has the status 1."""
    global _is_exiting
    with _lock:
        _is_exiting = True
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)


def _before_fork() -> None:
    """At its exit, a child would wait for ever for the timer's thread, which it does not have."""
    _lock.acquire()
    dump_stacks_after(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
