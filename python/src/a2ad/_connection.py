"""One gRPC stream to the server.

Threads do the reading and the writing, so that the lease is kept while the agent blocks its event loop.
"""

import asyncio
import contextlib
import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from ._endpoint import Endpoint
from ._schema import FromServer, FromWorker, Proto, field
from ._threads import on_thread

_METHOD = "/a2ad.worker.v1.WorkerService/Work"
_WELCOME_SECONDS = 20.0
# A draining worker still waits this long for a welcome, since turns may be right behind it.
_DRAINING_WELCOME_SECONDS = 1.0
_UNSENT_LIMIT = 1 << 20
# A batch passes this by one report at most, which keeps it within what the server takes.
_BATCH_BYTES = 1 << 19
_EVENTS_PER_YIELD = 64
# A message that has any of these goes to the event loop.
_DELIVERED = ("turns", "step_replies", "answers", "stops", "abandoned", "settled_children")


class Connection:
    def __init__(self, endpoint: Endpoint, hello: bytes, receive: Callable[["Connection", Proto], None]) -> None:
        """`receive` is called on the event loop with each message that has more than a ping."""
        self.size_limit = 0
        self.has_steps = False
        self.welcomed = False
        self._endpoint = endpoint
        self._hello = hello
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        # Callbacks on the loop, and the turns that they start, would otherwise get the empty context of a thread.
        self._context = contextvars.copy_context()
        self._lease = _WELCOME_SECONDS
        self._heard_at = time.monotonic()
        self._ending = (grpc.StatusCode.UNAVAILABLE, "the connection was closed")
        self.closed = False
        self._changed: queue.SimpleQueue[None] = queue.SimpleQueue()

        # Messages that come while the loop is busy share one wake-up.
        self._inbox: deque[Proto] = deque()
        self._delivery_due = False

        # This holds encoded reports. An empty entry only wakes the writer.
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._ping = 0
        self._pong = 0
        # This is true from when the loop may be stuck until it runs again.
        self._holds_pongs = False
        self._draining = False
        # Each counter is written by one thread alone, so neither needs a lock.
        self._queued_bytes = 0
        self._sent_bytes = 0
        self._events = 0
        self._room = asyncio.Event()
        self._room.set()

    async def run(self) -> tuple[grpc.StatusCode, str]:
        """Connects, and returns the status with which the stream has ended."""
        try:
            await on_thread(self._watch)
            return self._ending
        finally:
            self._close()
            self._room.set()

    def drain(self) -> None:
        """Asks for no more turns. A signal handler may call this."""
        self._draining = True
        self._outbox.put(b"")
        self._changed.put(None)

    def hold_pongs(self) -> None:
        """Answers no ping until the loop has run. Any thread may call this.

        The server gives a quiet worker a turn only after a pong. Until then the turn can go to another worker, or back
        to the queue, with no loss of an attempt. A turn that has been sent cannot be given back.
        """
        if not self._holds_pongs:
            self._holds_pongs = True
            self._on_loop(self._release_pongs)

    def _release_pongs(self) -> None:
        self._holds_pongs = False
        self._answer_ping()

    def _answer_ping(self) -> None:
        if not self._holds_pongs and self._pong != self._ping:
            self._pong = self._ping
            self._outbox.put(b"")

    def undelivered(self) -> list[Proto]:
        """Returns the messages that wait for the loop. Any thread may call this."""
        return list(self._inbox.copy())

    def now(self) -> float:
        return time.time()

    def send(self, report: bytes) -> None:
        encoded = field(2, report)
        self._queued_bytes += len(encoded)
        self._outbox.put(encoded)

    async def pace(self) -> None:
        """Waits while too much is unsent, and now and then lets the other turns run."""
        self._events += 1
        if self._queued_bytes - self._sent_bytes > _UNSENT_LIMIT and not self.closed:
            self._room.clear()
            # The writer may have emptied the outbox before it could see that somebody waits.
            if self._queued_bytes - self._sent_bytes > _UNSENT_LIMIT:
                await self._room.wait()
            else:
                self._room.set()
        elif self._events % _EVENTS_PER_YIELD == 0:
            await asyncio.sleep(0)

    def _close(self) -> None:
        self.closed = True
        self._outbox.put(b"")
        self._changed.put(None)

    def _on_loop(self, function: Callable[..., None], *args: Any) -> None:
        # The loop is closed if the worker has ended meanwhile.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *args, context=self._context)

    def _watch(self) -> None:
        """Holds the stream open until it ends or the server has been silent for a lease."""
        with self._endpoint.open_channel() as channel:
            work: Any = channel.stream_stream(_METHOD)
            call = work(self._batches(), metadata=self._endpoint.metadata)
            reader = threading.Thread(target=self._read, args=(call,), name="a2ad-reader", daemon=True)
            reader.start()
            self._keep_lease()
            silent = not self.closed
            call.cancel()
            reader.join()
        if silent:
            self._ending = (grpc.StatusCode.UNAVAILABLE, f"the server was silent for {self._lease:g} s")

    def _keep_lease(self) -> None:
        while not self.closed and (left := self._deadline() - time.monotonic()) > 0:
            step = self._lease / 8
            began = time.monotonic()
            with contextlib.suppress(queue.Empty):
                self._changed.get(timeout=min(left, step))
            if time.monotonic() - began > 2 * step:
                # This process has stood still, so the reader needs a moment to see what came meanwhile.
                self._heard_at = max(self._heard_at, time.monotonic() - self._lease + step)
            if self._holds_pongs:
                # Any message shows the server that the worker is alive.
                self._outbox.put(b"")

    def _deadline(self) -> float:
        return self._heard_at + (_DRAINING_WELCOME_SECONDS if self._draining and not self.welcomed else self._lease)

    def _read(self, call: Any) -> None:
        try:
            for data in call:
                self._heard_at = time.monotonic()
                message = FromServer.FromString(data)
                if not self.welcomed:
                    self._lease = message.welcome.lease_millis / 1000
                    self.size_limit = message.welcome.size_limit
                    self.has_steps = message.welcome.has_steps
                    self.welcomed = True
                    self._changed.put(None)
                if message.stops:
                    # The stopped turn may be blocking the loop.
                    self.hold_pongs()
                if message.ping:
                    self._ping = message.ping
                    self._answer_ping()
                if any(getattr(message, name) for name in _DELIVERED):
                    self._inbox.append(message)
                    if not self._delivery_due:
                        self._delivery_due = True
                        self._on_loop(self._deliver)
            self._ending = (grpc.StatusCode.OK, "the server ended the stream")
        except grpc.RpcError:
            self._ending = (call.code(), " ".join((call.details() or call.code().name).split()))
        finally:
            self._close()

    def _deliver(self) -> None:
        # This comes first, so that a message which arrives meanwhile is not left in the inbox.
        self._delivery_due = False
        while self._inbox:
            self._receive(self, self._inbox.popleft())

    def _batches(self) -> Iterator[bytes]:
        """Yields whatever is queued as one message. gRPC runs this on a thread of its own.

        That thread gets the interpreter's lock once the loop polls or blocks, so a batch usually holds all that one
        iteration of the loop has produced.
        """
        yield self._hello
        while not self.closed:
            reports = [self._outbox.get()]
            size = len(reports[0])
            while size < _BATCH_BYTES and not self._outbox.empty():
                reports.append(self._outbox.get())
                size += len(reports[-1])
            if self.closed:
                return
            # The pong goes with the next batch, and so overtakes the reports that still wait.
            reports.append(FromWorker(pong=self._pong, draining=self._draining).SerializeToString())
            yield b"".join(reports)
            self._sent_bytes += size
            if not self._room.is_set():
                self._on_loop(self._release_waiters)

    def _release_waiters(self) -> None:
        if self._queued_bytes - self._sent_bytes <= _UNSENT_LIMIT:
            self._room.set()
