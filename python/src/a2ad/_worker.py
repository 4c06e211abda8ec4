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
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Literal, NoReturn, TypeAlias, get_args

import grpc

from . import _schema as schema
from . import _watchdog
from ._abandoned import AbandonedSteps, read_abandoned
from ._agent import Agent, Runner, omits_past, run_turn, runner_for
from ._attempt import Attempt, log
from ._connection import Connection
from ._endpoint import Endpoint, FileName
from ._executor import ExecutorRunner
from ._loop import current_attempt, run_loop
from ._memory_use import uses_memory
from ._schema import JsonObject, Proto
from ._sdk_v0_3 import without_old_fields
from ._signals import handling_stop_signals, is_ctrl_c, is_main_thread
from ._threads import TurnThreads, call

OnAbandon: TypeAlias = Callable[[str, AbandonedSteps], object]
Overlap: TypeAlias = Literal["queue", "interrupt", "reject", "parallel"]

_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 5.0
# On the way out, agents that are still cleaning up get this long.
_CLEANUP_SECONDS = 3
# A local worker that can serve nobody gets this long before it makes way for its successor.
_GIVE_UP_SECONDS = 60.0
# It gets this long if its exit would cut turns short. Clients of models commonly wait as long for an answer.
_GIVE_UP_TURNS_SECONDS = 600.0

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
    resumable: bool = False,
    overlap: Overlap | None = None,
) -> None:
    """Runs an agent's turns for a server, and returns once SIGTERM or SIGINT has come and the last turn has ended.

    A second signal ends the process at once.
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
        resumable: Declares that every turn is safe to run again after a crash, even one that has begun no step.
        overlap: What happens to a message whose conversation has a running turn, unless the server's `--overlap` says.
            The default is `queue` for an agent that uses `turn.memory`, and otherwise `parallel`.
    """
    if _is_imported_by_new_process():
        return
    if _is_in_event_loop():
        raise RuntimeError("a2ad.run starts its own event loop, but one is running: call it outside any async function")
    runner = runner_for(agent)
    try:
        endpoint = Endpoint(url, key, tls_ca, tls_cert, tls_key)
        name = os.environ.get("A2AD_AGENT", "") if name is None else name
        hello = _hello(agent, runner, name, slots, card, resumable, overlap)
    except ValueError as error:
        raise SystemExit(f"a2ad worker: {error}") from None
    # Python holds back what is printed to a pipe, and a local worker's pipe is the server's log.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    try:
        refusal = _Worker(runner, endpoint, hello, slots, on_abandon).run()
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    if refusal:
        raise SystemExit(f"a2ad worker: {refusal}")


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


def _hello(
    agent: Agent,
    runner: Runner,
    name: str,
    slots: int,
    card: JsonObject | None,
    resumable: bool,
    overlap: Overlap | None,
) -> bytes:
    if not 1 <= slots < 1 << 32:
        raise ValueError(f"slots must be a count of at least 1, but it is {slots}")
    if overlap is not None and overlap not in get_args(Overlap):
        raise ValueError(f'overlap must be "queue", "interrupt", "reject" or "parallel", but it is {overlap!r}')
    omit_past = omits_past(runner)
    hello = {
        "agent": name,
        "slots": slots,
        "card": None if card is None else schema.from_plain(schema.AgentCard, without_old_fields(card)),
        "name": f"{socket.gethostname()}:{os.getpid()}",
        "omit_past": omit_past,
        # Only executors want the past, and they have no steps from which a rerun could go on.
        "start_afresh": not omit_past,
        "resumable": resumable,
        "overlap": f"OVERLAP_{(overlap or 'unspecified').upper()}",
        "uses_memory": not isinstance(runner, ExecutorRunner) and uses_memory(agent),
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
        # Only a local worker is sure to be replaced. On any other thread than the main one, it is a program's guest.
        self._may_exit = endpoint.is_local and is_main_thread()
        # The seconds that the loop's current stall had lasted when its turn was last seen to be wanted.
        self._wanted_until = 0.0
        self._draining = False
        self._drain_began = asyncio.Event()

    def run(self) -> str | None:
        """Returns why the server refused the worker, or None after a drain."""
        with _watchdog.watching(self._loop, self._on_stall):
            return run_loop(self._loop, self._serve(), self._fail_and_interrupt)

    async def _serve(self) -> str | None:
        # The loop's own signal handlers would not run while the agent blocks it.
        with handling_stop_signals(self._drain):
            refusal = await self._stay_connected()
            # The server ends a local worker that lingers after a drain, but learns of that only from a connected one.
            if self._may_exit and not (self._connection and self._connection.welcomed):
                reason = refusal or "it was told to stop while it had no connection"
                deadline = threading.Timer(_GIVE_UP_SECONDS, _exit, [reason])
                deadline.daemon = True
                deadline.start()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_CLEANUP_SECONDS)
        return refusal

    def _drain(self, number: int, _frame: object) -> None:
        if self._draining:
            # An exception could be caught by the agent, or wait for its cleanup.
            os._exit(128 + number)
        self._draining = True
        if number == signal.SIGINT and self._attempts:
            advice = "a2ad worker: finishing its turns; press Ctrl-C again to stop now"
            self._loop.call_soon_threadsafe(log.warning, advice)
        self._loop.call_soon_threadsafe(self._drain_began.set)
        if self._connection:
            self._connection.drain()

    def _on_stall(self, blocker: Attempt | None, seconds: float) -> None:
        """Runs on the watchdog's thread. Anything but a stopped turn may block the loop for any time."""
        if not (connection := self._connection):
            return
        connection.hold_pongs()
        turns = self._open_turns(connection)
        is_stopped = blocker is not None and (
            blocker.stop_reason is not None or (not blocker.over and blocker.request.id not in turns)
        )
        if not is_stopped or seconds <= _watchdog.STALL_SECONDS:
            self._wanted_until = seconds
        elif self._may_exit and seconds - self._wanted_until >= (_GIVE_UP_TURNS_SECONDS if turns else _GIVE_UP_SECONDS):
            # The server cuts the other turns short once the process is gone, so none can run in two places.
            _exit(f"a stopped turn has blocked its event loop for {seconds:g} s")

    def _open_turns(self, connection: Connection) -> set[int]:
        """Returns the turns that the server waits for, with regard to the messages that the loop has not seen."""
        if connection.closed:
            return set()
        turns = {turn for turn, attempt in self._attempts.copy().items() if not attempt.over}
        for message in connection.undelivered():
            turns |= {request.id for request in message.turns}
            turns -= {stop.turn for stop in message.stops}
        return turns

    async def _stay_connected(self) -> str | None:
        backoff = _FIRST_BACKOFF_SECONDS
        logged = None
        was_welcomed = False
        while True:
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
        for reply in message.step_replies:
            if reply.turn in attempts:
                attempts[reply.turn].deliver_step_reply(reply)

    async def _run(self, attempt: Attempt) -> None:
        """Runs a turn and then forgets it. A done callback would cost another iteration of the loop."""
        task = asyncio.current_task()
        assert task
        # This is not set sooner, since a task that is canceled before it starts runs none of its code.
        attempt.interrupt = task.cancel
        attempt.count_thread = self._threads.count
        attempt.break_off = self._fail_and_interrupt
        current_attempt.set(weakref.ref(attempt))
        try:
            if self._threads.is_full() and not attempt.over:
                await self._threads.wait_for_room()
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
        attempt.fail(text, error)


def _exit(reason: str) -> NoReturn:
    log.error("a2ad worker: exiting to be replaced, since %s", reason)
    os._exit(1)


async def _tell_abandoned(on_abandon: OnAbandon, abandoned: Proto) -> None:
    try:
        await call(on_abandon, abandoned.task_id, read_abandoned(abandoned))
    except (Exception, SystemExit, KeyboardInterrupt):
        log.exception("on_abandon raised for task %s", abandoned.task_id)
