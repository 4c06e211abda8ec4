"""One call to a step, in the protocol's terms: it is opened, is given tries, ends each, and gets its outcome.

Nothing here calls a function, so code that only has hooks before and after a call can use it too.
"""

import asyncio
import threading
from contextvars import ContextVar
from typing import Any

from ._attempt import Attempt
from ._identity import Repeats
from ._schema import JsonObject, Proto
from ._step import check_name
from ._text import well_formed

_MOST_TOKENS = 1 << 32


class CurrentStep:
    """The try of a step that is under way. `a2ad.current_step()` returns it."""

    def __init__(self, call: "StepCall", run: Proto) -> None:
        self._call = call
        self._run = run
        self._repeats = Repeats()
        self._has_timed_out = False

    @property
    def name(self) -> str:
        """The step's name."""
        return self._call.name

    @property
    def idempotency_key(self) -> str:
        """A key that is the same in every try, rerun and retry of this step, and in no other step."""
        return str(self._run.idempotency_key)

    @property
    def attempt(self) -> int:
        """The try's number, from 1. Tries that a crash cut short count too."""
        return int(self._run.number)

    @property
    def trace(self) -> dict[str, str]:
        """The `traceparent` and `tracestate` headers that carry the trace on from this try."""
        return dict(self._run.trace)

    def add_usage(self, *, model: str, input_tokens: int = 0, output_tokens: int = 0) -> None:
        """Like `Turn.add_usage`, but it is not awaited, and any thread may call it."""
        call = self._call
        usage = usage_fields(model, input_tokens, output_tokens, call.number)
        if threading.get_ident() == call.loop_thread:
            call.attempt.report(usage=usage)
        elif not call.attempt.over:
            call.loop.call_soon_threadsafe(lambda: call.attempt.report(usage=usage))


running_try: ContextVar[CurrentStep | None] = ContextVar("a2ad_step", default=None)


def current_step() -> CurrentStep:
    """Returns the try of the innermost step whose function is running. Outside any, it raises RuntimeError."""
    if (current := running_try.get()) is None:
        raise RuntimeError(
            "no step is running here: call a2ad.current_step() inside a function that turn.step calls, "
            "and start that function's own threads with contextvars.copy_context().run"
        )
    return current


def usage_fields(model: str, input_tokens: int, output_tokens: int, step: int) -> JsonObject:
    check_name("model", model)
    for name, count in (("input_tokens", input_tokens), ("output_tokens", output_tokens)):
        if not isinstance(count, int) or isinstance(count, bool) or not 0 <= count <= _MOST_TOKENS:
            raise ValueError(f"{name} must be a count from 0 to {_MOST_TOKENS}, but it is {count!r}")
    return {"model": well_formed(model), "input_tokens": input_tokens, "output_tokens": output_tokens, "step": step}


class StepCall:
    """Its methods are called on the event loop."""

    def __init__(self, attempt: Attempt, fields: JsonObject, parent: "StepCall | None", branch: object) -> None:
        """Opens the call with these fields of a `BeginStep`."""
        self.attempt = attempt
        self.parent = parent
        # The branch has made the call, and the task waits for its replies.
        self.branch = branch
        self.task = asyncio.current_task()
        self.name: str = fields["name"]
        # This is 0 until the first reply.
        self.number = 0
        # This is true from when `next` has returned a try until that try is ended.
        self.is_trying = False
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self._reply: asyncio.Future[Proto] = self.loop.create_future()
        self._id = next(attempt.call_ids)
        attempt.step_calls[self._id] = self
        attempt.report(begin_step=fields | {"call": self._id, "parent": parent.number if parent else 0})

    @property
    def is_open(self) -> bool:
        return self._id in self.attempt.step_calls

    def deliver(self, reply: Proto) -> None:
        if not reply.HasField("run"):
            self._forget()
        if not self._reply.done():
            self._reply.set_result(reply)

    async def next(self) -> CurrentStep | Proto:
        """Returns a try to make, or else the last `StepReply`. If this is canceled, the call is abandoned."""
        self.task = asyncio.current_task()
        try:
            reply = await self._reply
            self.attempt.check_running()
        except BaseException:
            self.abandon()
            raise
        self.number = reply.number
        if not reply.HasField("run"):
            return reply
        if not self.is_open:
            raise asyncio.CancelledError
        self.is_trying = True
        return CurrentStep(self, reply.run)

    def end_try(self, **outcome: Any) -> None:
        """Takes the fields of an `EndStep`."""
        self.is_trying = False
        self._reply = self.loop.create_future()
        if self.is_open:
            self.attempt.report(end_step={"call": self._id, **outcome})
        else:
            self._reply.cancel()

    def leave(self) -> None:
        """Stops waiting for a try that runs on, and will be ended as usual. An equal call gets its outcome."""
        if self.is_open:
            self.attempt.report(end_step={"call": self._id, "left": True})

    def report_stopped(self) -> None:
        """Gives back the place under the limit of a try that was ended while it still ran."""
        self.attempt.report(end_step={"call": self._id, "stopped": True})

    def abandon(self) -> None:
        """Stops waiting. The outcome of a try that has been ended is still recorded."""
        self.is_trying = False
        self._reply.cancel()
        if self.is_open:
            self._forget()
            self.attempt.report(end_step={"call": self._id, "abandoned": True})

    def _forget(self) -> None:
        self.attempt.step_calls.pop(self._id, None)
        self.attempt.on_step_closed()
