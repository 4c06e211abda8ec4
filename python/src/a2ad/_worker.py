"""The worker: it stays connected to the server, and starts and stops turns as it is told."""

import asyncio
import contextlib
import io
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from typing import TypeAlias

import grpc

from . import _schema as schema
from . import _watchdog
from ._agent import Agent, Runner, omits_past, run_turn, runner_for
from ._attempt import Attempt, log
from ._checkpoint import Checkpoint
from ._connection import Connection
from ._endpoint import Endpoint, FileName
from ._exit import bound_exit, exit_now
from ._loop import CLEANUP_SECONDS, current_attempt, run_loop
from ._schema import JsonObject, Proto
from ._sdk_v0_3 import without_old_fields
from ._signals import handling_stop_signals, is_ctrl_c, is_main_thread
from ._threads import TurnThreads, call

OnAbandon: TypeAlias = Callable[[str, JsonObject], object]

_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 5.0
# A blocked loop, or threads that leave no room, get this long before the worker gives up on them.
_GIVE_UP_SECONDS = 60.0
# A worker that gives up waits this long for the server to take its last reports.
_LAST_REPORTS_SECONDS = 1.0
_BLOCKED = "The agent's worker was blocked, and had to stop."

_FATAL_ADVICE = {
    grpc.StatusCode.UNAUTHENTICATED: "check A2AD_KEY or the client certificate",
    grpc.StatusCode.PERMISSION_DENIED: "check the server's --allow-worker",
    grpc.StatusCode.INVALID_ARGUMENT: "check A2AD_AGENT and the card",
    grpc.StatusCode.UNIMPLEMENTED: "check that A2AD_URL names an a2ad server that takes workers",
}
# gRPC's details say this when the answer was plain HTTP, from whose status it has made up the code.
_PLAIN_HTTP_ANSWER = "Received http2 header with status"


def run(
    agent: Agent,
    *,
    url: str | None = None,
    key: str | None = None,
    name: str | None = None,
    slots: int = 64,
    card: JsonObject | None = None,
    tls_ca: FileName | None = None,
    tls_cert: FileName | None = None,
    tls_key: FileName | None = None,
    on_abandon: OnAbandon | None = None,
) -> None:
    """Runs an agent's turns for a server, and returns once SIGTERM or SIGINT has come and the last turn has ended.

    A second signal ends the process at once. Once the program has ended, other threads get five seconds to end too.
    A bad setting, or a server that refuses the worker, raises SystemExit with one line that says why.

    Args:
        agent: A coroutine function that takes a `Turn`, a plain function that takes a `BlockingTurn`, or an
            `AgentExecutor` of the official SDK.
        url: The server, as `http://HOST:PORT` or `https://HOST:PORT`. The default is A2AD_URL.
        key: An API key or a token. The default is A2AD_KEY.
        name: The agent's name on the server. The default is A2AD_AGENT, or else the server's default agent.
        slots: How many turns run at once.
        card: What the agent says of itself, as an AgentCard in A2A's JSON form.
        tls_ca: A PEM file of the authorities to trust. The default is A2AD_WORKER_TLS_CA.
        tls_cert: A PEM file with the worker's certificate, for mutual TLS. The default is A2AD_WORKER_TLS_CERT.
        tls_key: A PEM file with that certificate's private key. The default is A2AD_WORKER_TLS_KEY.
        on_abandon: Called with a task's id and the results of its latest steps when the server itself ends that task.
    """
    if _is_imported_by_new_process():
        return
    if _is_in_event_loop():
        raise RuntimeError("a2ad.run starts its own event loop, but one is running: call it outside any async function")
    runner = runner_for(agent)
    try:
        endpoint = Endpoint(url, key, tls_ca, tls_cert, tls_key)
        hello = _hello(os.environ.get("A2AD_AGENT", "") if name is None else name, slots, card, omits_past(runner))
    except ValueError as error:
        raise SystemExit(f"a2ad worker: {error}") from None
    # Python holds back what is printed to a pipe, and a local worker's pipe is the server's log.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    status = 1
    try:
        if problem := _Worker(runner, endpoint, hello, slots, on_abandon).run():
            raise SystemExit(f"a2ad worker: {problem}")
        status = 0
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
        raise SystemExit(status) from None
    finally:
        if is_main_thread():
            bound_exit(status)


def _is_imported_by_new_process() -> bool:
    """Under `spawn` and `forkserver`, each process of a pool imports the main module, and must not become a worker.

    `multiprocessing` sets this attribute during that import, and reads it for its own error about the `__main__` guard.
    """
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def _is_from_proxy(code: grpc.StatusCode, details: str) -> bool:
    """Says whether an ending cannot be from a server that takes workers. Some proxies send a 404 as UNIMPLEMENTED."""
    return code == grpc.StatusCode.UNIMPLEMENTED or _PLAIN_HTTP_ANSWER in details


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _hello(agent: str, slots: int, card: JsonObject | None, omit_past: bool) -> bytes:
    if not 1 <= slots < 1 << 32:
        raise ValueError(f"slots must be a count of at least 1, but it is {slots}")
    hello = {
        "agent": agent,
        "slots": slots,
        "card": None if card is None else schema.from_plain(schema.AgentCard, without_old_fields(card)),
        "name": f"{socket.gethostname()}:{os.getpid()}",
        "omit_past": omit_past,
        # Only executors want the past, and they have no steps from which a rerun could go on.
        "start_afresh": not omit_past,
    }
    return bytes(schema.FromWorker(hello=hello).SerializeToString())


class _Worker:
    def __init__(
        self, runner: Runner, endpoint: Endpoint, hello: bytes, slots: int, on_abandon: OnAbandon | None
    ) -> None:
        self._runner = runner
        self._endpoint = endpoint
        self._hello = hello
        self._on_abandon = on_abandon
        self._connection: Connection | None = None
        self._attempts: dict[int, Attempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads = TurnThreads(slots)
        self._loop = asyncio.new_event_loop()
        # On any other thread, the worker is a guest in a program that is not its to end.
        self._owns_process = is_main_thread()
        self._was_signaled = False
        # Once this is true, the worker ends with its connection.
        self._draining = False
        self._drain_began = asyncio.Event()

    def run(self) -> str | None:
        """Returns why the worker cannot go on, or None after a drain."""
        with _watchdog.watching(self._loop, self._on_stall):
            return run_loop(self._loop, self._serve(), self._fail_and_interrupt)

    async def _serve(self) -> str | None:
        # The loop's own signal handlers would not run while the agent blocks it.
        with handling_stop_signals(self._on_signal):
            problem = await self._stay_connected()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=CLEANUP_SECONDS)
        return problem

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._was_signaled:
            # An exception could be caught by the agent, or wait for its cleanup.
            os._exit(128 + number)
        self._was_signaled = True
        if number == signal.SIGINT and self._attempts:
            advice = "a2ad worker: finishing its turns; press Ctrl-C again to stop now"
            self._loop.call_soon_threadsafe(log.warning, advice)
        self._drain()

    def _drain(self) -> None:
        self._draining = True
        self._loop.call_soon_threadsafe(self._drain_began.set)
        if self._connection:
            self._connection.drain()

    def _step_aside(self, reason: str) -> None:
        """Takes no more turns. A local worker is replaced, and a remote one connects again if it recovers."""
        if self._connection and not self._connection.draining:
            log.warning("a2ad worker: taking no more turns, since %s", reason)
            if self._endpoint.is_local:
                self._drain()
            else:
                self._connection.drain()

    def _on_stall(self, blocker: Attempt | None, seconds: float) -> None:
        """Runs on the watchdog's thread. A turn that the server still waits for may block the loop for any time."""
        if not (connection := self._connection):
            return
        connection.hold_pongs()
        turns = self._open_turns(connection)
        is_stopped = blocker is not None and (
            blocker.stop_reason is not None or (not blocker.over and blocker.request.id not in turns)
        )
        is_overdue = seconds >= _GIVE_UP_SECONDS
        if is_stopped or is_overdue:
            self._step_aside("its event loop is blocked")
        # The agent's cleanup after a drain may block too, so that gets the full time unless its turn was stopped.
        is_done = self._draining and is_stopped and not turns
        if is_done or (is_overdue and (is_stopped or not turns)):
            for turn in turns:
                connection.cut_short(turn, _BLOCKED)
            if self._owns_process:
                self._exit_blocked(connection, seconds)

    def _open_turns(self, connection: Connection) -> set[int]:
        """Returns the turns that the server waits for, with regard to the messages that the loop has not seen."""
        if connection.closed:
            return set()
        turns = {turn for turn, attempt in self._attempts.copy().items() if not attempt.over}
        for message in connection.undelivered():
            turns |= {request.id for request in message.turns}
            turns -= {stop.turn for stop in message.stops}
        return turns

    def _exit_blocked(self, connection: Connection, seconds: float) -> None:
        log.error("a2ad worker: exiting, since its event loop has been blocked for %g s", seconds)
        deadline = time.monotonic() + _LAST_REPORTS_SECONDS
        while not connection.closed and time.monotonic() < deadline:
            time.sleep(0.01)
        exit_now(1)

    async def _wait_for_room(self, seconds: float) -> bool:
        """Waits for threads that turns have left behind, unless a drain begins. Returns whether there is room."""
        waits = [asyncio.create_task(self._threads.wait_for_room()), asyncio.create_task(self._drain_began.wait())]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        return not self._threads.is_full()

    async def _stay_connected(self) -> str | None:
        backoff = _FIRST_BACKOFF_SECONDS
        logged = None
        was_welcomed = False
        while True:
            if self._threads.is_full() and not await self._wait_for_room(_GIVE_UP_SECONDS) and not self._draining:
                return "the threads of stopped turns do not end: give the agent's blocking calls a timeout"
            connection = self._connection = Connection(self._endpoint, self._hello, self._receive)
            if self._draining:
                return None
            began = time.monotonic()
            try:
                code, details = await connection.run()
            finally:
                attempts, self._attempts = self._attempts, {}
                for attempt in attempts.values():
                    attempt.stop("disconnected")
            if self._draining:
                if code != grpc.StatusCode.OK and attempts:
                    log.warning("a2ad worker: the connection was lost before the last turn had ended: %s", details)
                return None
            was_welcomed |= connection.welcomed
            # After a welcome the URL is known to be right, so a proxy's answer only means that the server is down.
            if code in _FATAL_ADVICE and not (was_welcomed and _is_from_proxy(code, details)):
                return f"{self._endpoint.url} refused this worker ({code.name}: {details}): {_FATAL_ADVICE[code]}"
            if connection.welcomed and not attempts:
                # A server that shuts down ends its streams, so this alone is no cause for a warning.
                log.info("a2ad worker: the stream from %s has ended: %s", self._endpoint.url, details)
                logged = None
            elif connection.welcomed or details != logged:
                log.warning("a2ad worker: no connection to %s, and trying again: %s", self._endpoint.url, details)
                logged = details
            if connection.welcomed and time.monotonic() - began > backoff:
                backoff = _FIRST_BACKOFF_SECONDS
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._drain_began.wait(), random.uniform(backoff / 2, backoff))
            backoff = min(backoff * 2, _LONGEST_BACKOFF_SECONDS)

    def _receive(self, connection: Connection, message: Proto) -> None:
        attempts = self._attempts
        for request in message.turns:
            attempt = attempts[request.id] = Attempt(request, connection)
            self._tasks.add(asyncio.create_task(self._run(attempt)))
        for answer in message.answers:
            if answer.turn in attempts:
                attempts[answer.turn].answer(answer)
        for stop in message.stops:
            if stop.turn in attempts:
                attempts[stop.turn].stop(schema.stop_reason_name(stop.reason))
        if self._on_abandon:
            for abandoned in message.abandoned:
                task = asyncio.create_task(_tell_abandoned(self._on_abandon, abandoned))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        for child in message.settled_children:
            if child.turn in attempts:
                attempts[child.turn].settle_child(child.key, child.task)

    async def _run(self, attempt: Attempt) -> None:
        """Runs a turn and then forgets it. A done callback would cost another iteration of the loop."""
        task = asyncio.current_task()
        assert task
        # This is not set sooner, since a task that is canceled before it starts runs none of its code.
        attempt.interrupt = task.cancel
        attempt.count_thread = self._threads.count
        current_attempt.set(weakref.ref(attempt))
        try:
            if self._threads.is_full() and not await self._wait_for_room(_watchdog.STALL_SECONDS):
                # This turn cannot be given back, so it runs all the same. The drain keeps further ones away.
                self._step_aside("the threads of stopped turns are still running")
            if not attempt.over:
                await run_turn(self._runner, attempt)
        except asyncio.CancelledError as error:
            # If the turn still runs, the agent has awaited something that was canceled.
            if not attempt.over:
                self._fail(attempt, error)
        except GeneratorExit as error:
            if not attempt.over:
                self._fail(attempt, error)
            raise
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            self._fail(attempt, error)
        finally:
            self._tasks.discard(task)
            # After a new connection, the same number may belong to another turn.
            if self._attempts.get(attempt.request.id) is attempt:
                del self._attempts[attempt.request.id]

    def _fail_and_interrupt(self, attempt: Attempt, error: BaseException) -> None:
        self._fail(attempt, error)
        attempt.stop_reason = "failed"
        attempt.interrupt()

    def _fail(self, attempt: Attempt, error: BaseException) -> None:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        if attempt.over:
            log.warning("the agent raised after its turn of task %s had ended:\n%s", attempt.request.task_id, text)
        elif not self._endpoint.is_local:
            # A local worker's output goes to the server's log, which gets the traceback from the report.
            log.error("the agent failed its turn of task %s:\n%s", attempt.request.task_id, text)
        attempt.fail(text)


async def _tell_abandoned(on_abandon: OnAbandon, abandoned: Proto) -> None:
    try:
        await call(on_abandon, abandoned.task_id, Checkpoint(abandoned.checkpoint).steps())
    except (Exception, SystemExit, KeyboardInterrupt):
        log.exception("on_abandon raised for task %s", abandoned.task_id)
