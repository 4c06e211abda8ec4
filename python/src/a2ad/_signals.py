"""Handles the signals that end the worker, in this process alone."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

# The handlers that the worker's own have replaced, by signal.
_replaced: dict[int, Any] = {}
# The worker's own handlers, by signal.
_installed: dict[int, object] = {}
# The signals that each thread has blocked for its fork.
_forking = threading.local()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_ctrl_c(error: BaseException) -> bool:
    """Says whether an exception is taken for a real Ctrl-C, which it can be only under Python's own handler."""
    is_pythons = is_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return is_pythons and isinstance(error, KeyboardInterrupt)


def may_raise_on_signal() -> bool:
    """Says whether a signal could raise an exception on this thread. The worker's own handlers never do."""
    handlers = map(signal.getsignal, signal.valid_signals())
    return is_main_thread() and any(callable(each) and each not in _installed.values() for each in handlers)


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handles SIGTERM and SIGINT, unless this is not the main thread, which alone can."""
    if not is_main_thread():
        yield
        return
    try:
        for number in (signal.SIGTERM, signal.SIGINT):
            _replaced[number] = signal.signal(number, handler) or signal.SIG_DFL
            _installed[number] = handler
        with _waking_loop():
            yield
    finally:
        _restore()


@contextlib.contextmanager
def _waking_loop() -> Iterator[None]:
    """Makes every signal wake the event loop. One that reaches another thread would otherwise wait until it wakes."""
    loop, (reader, writer) = asyncio.get_running_loop(), socket.socketpair()
    with reader, writer, contextlib.ExitStack() as undo:
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno())
        if earlier == -1:
            undo.callback(signal.set_wakeup_fd, -1)
            loop.add_reader(reader, reader.recv, 4096)
            undo.callback(loop.remove_reader, reader)
        else:
            # The loop has arranged this itself.
            signal.set_wakeup_fd(earlier)
        yield


def _restore() -> None:
    _installed.clear()
    while _replaced:
        signal.signal(*_replaced.popitem())


def _block() -> None:
    """Python drops a signal that reaches a child right after the fork, so it has to wait until the child is ready."""
    numbers = set(_replaced)
    _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, getattr(_forking, "blocked", ()))


def _reset_child() -> None:
    """With the worker's handlers, a child would survive the SIGTERM with which `multiprocessing` ends it."""
    if _replaced:
        signal.set_wakeup_fd(-1)
    _restore()
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_child)
