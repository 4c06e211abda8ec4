"""One attempt at one turn, in the protocol's terms: the reports that it sends and the answers that it waits for."""

import asyncio
import builtins
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ._schema import JsonObject, Proto, Report, field

if TYPE_CHECKING:
    from ._step_call import StepCall

log = logging.getLogger("a2ad")

_ERROR_CHARACTERS = 16_000
# Python 3.10 has no groups of exceptions, and nothing is an instance of an empty tuple.
GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())


class Sender(Protocol):
    """The way to the server, or to its stand-in in `a2ad.testing`."""

    size_limit: int
    has_steps: bool

    def send(self, report: bytes) -> None: ...

    async def pace(self) -> None: ...

    def now(self) -> float: ...


class Attempt:
    def __init__(self, request: Proto, sender: Sender) -> None:
        self.request = request
        self.pace = sender.pace
        self.now = sender.now
        self.size_limit = sender.size_limit
        self.has_steps = sender.has_steps
        self.stop_reason: str | None = None
        # Once this is true, the server wants no more reports.
        self.over = False
        # This interrupts the agent. Whoever runs the agent sets it.
        self.interrupt: Callable[[], object] = lambda: None
        # This is told when a thread of the turn starts (1) or ends (-1). Whoever runs the agent may set it.
        self.count_thread: Callable[[Attempt, int], None] = lambda attempt, change: None
        # The error of the protocol that the client gets if the turn fails, as the fields of a `Refusal`.
        self.refusal: dict[str, Any] | None = None
        # This fails the turn with an error that the agent cannot catch. Whoever runs the agent sets it.
        self.break_off: Callable[[Attempt, BaseException], None] = lambda attempt, error: None
        # The agent's function, and the program's threads from before it was called. Whoever calls it sets them.
        self.agent: object = None
        self.earlier_threads: set[threading.Thread] = set()
        # The open calls to steps, by their ids.
        self.step_calls: dict[int, StepCall] = {}
        self.call_ids = itertools.count(1)
        self.on_step_closed: Callable[[], object] = lambda: None
        # The errors that steps have raised in the agent, by their ids, each with its step's number.
        self.step_errors: dict[int, tuple[BaseException, int]] = {}
        self._sender = sender
        self._id_field: bytes = Report(turn=request.id).SerializeToString()
        self._queries: deque[asyncio.Future[Proto]] = deque()
        self._awaited_children: dict[str, deque[asyncio.Future[Proto]]] = {}

    def emit(self, event: bytes, checkpoint: str = "", question: JsonObject | None = None) -> None:
        """Queues a serialized StreamResponse. A checkpoint and a question's terms commit with it or not at all."""
        if not self.over:
            self.check_size("an event", len(event), "send it in smaller pieces, or send a URL")
            beside = b""
            if checkpoint:
                beside = field(2, checkpoint.encode())
                self.check_size("the outcome, with turn.state,", len(beside) + len(event), "keep less in either")
            if question:
                beside += Report(question=question).SerializeToString()
                self.check_size("the question, with its terms,", len(beside) + len(event), "use a smaller schema")
            self._sender.send(self._id_field + beside + field(4, event))

    def report(self, **fields: Any) -> None:
        if not self.over:
            self._sender.send(self._id_field + Report(**fields).SerializeToString())

    def command(self, what: str, **fields: Any) -> None:
        """Queues a report that the agent has asked for, and whose size is thus up to the agent."""
        self.check_running()
        report = self._id_field + Report(**fields).SerializeToString()
        self.check_size(what, len(report), "send less, or send a URL")
        self._sender.send(report)

    def set_memory(self, memory: str) -> None:
        self.check_size("turn.memory", len(memory.encode()), "drop or summarize its oldest entries")
        self.report(memory=memory)

    async def query(self, **subject: Any) -> Proto:
        self.check_running()
        future = asyncio.get_running_loop().create_future()
        report = self._id_field + Report(query=subject).SerializeToString()
        self.check_size("a query", len(report), "check the task's id")
        self._queries.append(future)
        self._sender.send(report)
        answer = await future
        if answer.error:
            raise RuntimeError(f"the server could not answer: {answer.error}")
        return answer

    def answer(self, answer: Proto) -> None:
        if self._queries and not (future := self._queries.popleft()).done():
            future.set_result(answer)

    async def await_child(self, key: str) -> Proto:
        """Returns the child's task once it has ended or asks a question."""
        self.command("a child's key", await_child=key)
        future = asyncio.get_running_loop().create_future()
        self._awaited_children.setdefault(key, deque()).append(future)
        return await future

    def settle_child(self, key: str, task: Proto) -> None:
        # The server sends one result for each request, even if the agent has stopped waiting for it.
        if (futures := self._awaited_children.get(key)) and not (future := futures.popleft()).done():
            future.set_result(task)

    def deliver_step_reply(self, reply: Proto) -> None:
        if call := self.step_calls.get(reply.call):
            call.deliver(reply)

    def end(self, **fields: Any) -> None:
        """Sends the last report, if there is one."""
        if fields:
            self.report(**fields)
        self.over = True
        for futures in (self._queries, *self._awaited_children.values()):
            while futures:
                futures.popleft().cancel()
        for call in list(self.step_calls.values()):
            call.abandon()
        self.step_errors.clear()

    def fail(self, traceback: str, error: BaseException | None = None) -> None:
        text = traceback[-_ERROR_CHARACTERS:].encode(errors="backslashreplace").decode()
        self.end(error=text, refusal=self.refusal, failed_step=self._failed_step(error))

    def _failed_step(self, error: BaseException | None) -> int:
        """Returns the number of the step that raised this error or the nearest of its causes, or 0."""
        errors = deque([error])
        seen = set()
        while errors:
            if (each := errors.popleft()) is None or id(each) in seen:
                continue
            if id(each) in self.step_errors:
                return self.step_errors[id(each)][1]
            seen.add(id(each))
            errors += [each.__cause__, *(each.exceptions if isinstance(each, GROUP) else ()), each.__context__]
        return 0

    def stop(self, reason: str) -> None:
        if not self.over:
            self.stop_reason = reason
            self.end()
            self.interrupt()

    def check_running(self) -> None:
        if self.stop_reason is not None:
            raise asyncio.CancelledError(self.stop_reason)
        if self.over:
            raise RuntimeError("this turn has ended: await all work that uses it before the agent returns")

    def check_size(self, what: str, size: int, advice: str) -> None:
        if size > self.size_limit:
            raise ValueError(f"{what} has {size} bytes, but the server takes {self.size_limit}: {advice}")
