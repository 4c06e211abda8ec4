"""Runs one turn's steps in `a2ad.testing`, as the server does."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _schema as schema
from ._attempt import Attempt
from ._schema import Proto
from ._test_ledger import Ledger, StoredStep, group_of, hints_of
from ._test_task import StoredTask

# A call in doubt waits for as long as the step in question first took to be reached, within these bounds.
_LEAST_PATIENCE_SECONDS = 3.0
_MOST_PATIENCE_SECONDS = 60.0
_PROBLEMS = {"doubtful": "had other arguments", "taken": "was taken for an earlier call with the same arguments"}


@dataclass(eq=False)
class _Call:
    begin: Proto
    since: float = field(default_factory=time.monotonic)


class TurnSteps:
    def __init__(self, attempt: Attempt, task: StoredTask, on_finished: Callable[[StoredStep], None]) -> None:
        self._attempt = attempt
        self._task = task
        self._on_finished = on_finished
        self._ledger = Ledger(task.steps, attempt.request.message_position)
        # These hold the open calls by their ids: those with no step yet, those in a try, and those between tries.
        self._waiting: dict[int, _Call] = {}
        self._working: dict[int, tuple[_Call, StoredStep]] = {}
        self._pausing: dict[int, tuple[_Call, StoredStep]] = {}
        self._has_calls = False
        self._began = time.monotonic()
        self._last_claim = self._began

    @property
    def has_doubts(self) -> bool:
        return bool(self._waiting)

    def next_due(self) -> float | None:
        return min((step.due for _, step in self._pausing.values()), default=None)

    def is_busy(self) -> bool:
        """A step with an open call inside it is only waiting for that call."""
        parents = {step.parent for _, step in (*self._working.values(), *self._pausing.values())}
        return self.has_doubts or any(step.number not in parents for _, step in self._working.values())

    def begin(self, begin: Proto) -> None:
        self._has_calls = True
        self._task.exists = True
        call = self._waiting[begin.call] = _Call(begin)
        self._claim(call)

    def advance(self) -> None:
        """Goes on with the calls that were in doubt, and with those whose next try is due."""
        for call in list(self._waiting.values()):
            self._claim(call)
        for call, step in list(self._pausing.values()):
            if step.due <= self._attempt.now() and not self._attempt.over:
                del self._pausing[call.begin.call]
                self._start_try(call, step)

    def _claim(self, call: _Call) -> None:
        if self._attempt.over:
            return
        begin = call.begin
        if found := self._ledger.find(group_of(begin), hints_of(begin)):
            match, step = found
            if match in ("likely", "doubtful") and self._must_wait(call, step):
                return
            if match in _PROBLEMS:
                return self._attempt.break_off(self._attempt, _doubt(begin.name, step.number, _PROBLEMS[match]))
            self._ledger.claim(step, hints_of(begin))
            if match == "same":
                self._last_claim = time.monotonic()
        else:
            step = self._ledger.add(group_of(begin), hints_of(begin))
            step.lead = time.monotonic() - self._began
        del self._waiting[begin.call]
        if self._ledger.is_finished(step):
            self._reply(call, step, **({"output": step.output} if step.status == "done" else {"error": step.error}))
        elif step.status == "pausing":
            self._pausing[begin.call] = (call, step)
        else:
            self._start_try(call, step)

    def _must_wait(self, call: _Call, step: StoredStep) -> bool:
        patience = min(_LEAST_PATIENCE_SECONDS + step.lead, _MOST_PATIENCE_SECONDS)
        if not call.begin.is_alone and time.monotonic() - max(self._last_claim, call.since) < patience:
            return True
        # Equal calls take their steps in order.
        return call is not next(each for each in self._waiting.values() if group_of(each.begin) == group_of(call.begin))

    def _start_try(self, call: _Call, step: StoredStep) -> None:
        if step.status == "reopened" or not step.tries:
            step.started = self._attempt.now()
        if step.status in ("failed", "reopened"):
            step.forgiven_errors = step.errors
        step.status = "running"
        step.tries += 1
        step.parent_errors = self._ledger.errors_of(step.parent)
        self._ledger.release_children(step)
        self._working[call.begin.call] = (call, step)
        self._reply(call, step, run={"idempotency_key": step.idempotency_key, "number": step.tries})

    def end(self, end: Proto) -> None:
        if end.abandoned:
            for calls in (self._waiting, self._working, self._pausing):
                calls.pop(end.call, None)
            return
        call, step = self._working.pop(end.call)
        step.ended = self._attempt.now()
        for index, (before, after) in enumerate(zip(step.hints, end.hints, strict=False)):
            step.hints[index] = before if before == after else None
        if end.HasField("output"):
            step.status = "done"
            step.output = end.output
        else:
            step.status = "failed"
            step.error = end.error
            step.errors += 1
            errors = step.errors - step.forgiven_errors
            if end.is_retryable and errors < call.begin.attempts:
                step.status = "pausing"
                step.due = step.ended + max(_pause(call.begin, errors), end.retry_after_seconds)
                self._pausing[end.call] = (call, step)
                return
        self._on_finished(step)
        self._reply(call, step, recorded=True)

    def add_usage(self, usage: Proto) -> None:
        if not usage.step:
            # After a step, the numbers may be from its stored result, which each wake gets again.
            wake = None if self._has_calls else self._attempt.request.wakes
            group = (0, usage.model, f"usage {usage.input_tokens} {usage.output_tokens} {wake}")
            if found := self._ledger.find(group, []):
                return self._ledger.claim(found[1], [])
            self._ledger.add(group, []).status = "done"
        self._task.usage.append((usage.model, usage.input_tokens, usage.output_tokens))

    def _reply(self, call: _Call, step: StoredStep, **fields: Any) -> None:
        reply = schema.StepReply(call=call.begin.call, number=step.number, **fields)
        asyncio.get_running_loop().call_soon(self._attempt.deliver_step_reply, reply)


def _pause(begin: Proto, errors: int) -> float:
    doubled: float = begin.backoff_seconds * 2.0 ** min(errors - 1, 64)
    return float(min(doubled, begin.max_backoff_seconds)) * random.uniform(2 / 3, 4 / 3)


def _doubt(name: str, number: int, problem: str) -> RuntimeError:
    return RuntimeError(
        f'The step "{name}" cannot be told from step {number} of an earlier run, which {problem}. It was not run. '
        "Give the step a key that says which call it is, or move whatever changes between runs, such as the time, "
        "inside the step."
    )
