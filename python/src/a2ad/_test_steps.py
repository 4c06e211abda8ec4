"""Runs one turn's steps in `a2ad.testing`, as the server does."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _schema as schema
from ._attempt import Attempt
from ._other_work import has_other_work
from ._schema import Proto
from ._test_ledger import Ledger, Match, StoredStep, group_of, hints_of, pass_over_ids
from ._test_task import StoredTask

# A call in doubt waits for as long as the step in question first took to be reached, within these bounds.
_LEAST_PATIENCE_SECONDS = 3.0
_MOST_PATIENCE_SECONDS = 60.0


@dataclass(eq=False)
class _Call:
    begin: Proto
    since: float = field(default_factory=time.monotonic)
    keeps_turn: bool = False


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
        # These calls are held back, since an earlier run gave their steps up.
        self._passed: dict[int, tuple[_Call, StoredStep]] = {}
        # These steps have an open call.
        self._held: set[StoredStep] = set()
        self._has_calls = False
        self._has_guessed = False
        self._began = time.monotonic()
        self._last_claim = self._began
        self._began_on_clock = attempt.now()

    @property
    def has_doubts(self) -> bool:
        return bool(self._waiting or self._passed)

    @property
    def keeps_turn(self) -> bool:
        return any(call.keeps_turn for call, _ in self._pausing.values())

    def _has_other_work(self) -> bool:
        """A pause is not skipped while the turn works, or if one of the turn's own timers would end in it."""
        now = self._attempt.now()
        skipped = now - self._began_on_clock - (time.monotonic() - self._began)
        for number, (call, step) in self._pausing.items():
            if call.keeps_turn and (open_call := self._attempt.step_calls.get(number)):
                return has_other_work(open_call, step.due - now + skipped)
        return False

    def parks(self) -> bool:
        """Says whether any pause lets the turn be parked."""
        return any(not call.keeps_turn for call, _ in self._pausing.values())

    def next_due(self) -> float | None:
        return min((step.due for _, step in self._pausing.values()), default=None)

    def is_busy(self) -> bool:
        """A step with an open call inside it is only waiting for that call."""
        parents = {step.parent for _, step in (*self._working.values(), *self._pausing.values())}
        is_trying = any(step.number not in parents for _, step in self._working.values())
        return self.has_doubts or is_trying or self._has_other_work()

    def begin(self, begin: Proto) -> None:
        self._has_calls = True
        self._task.exists = True
        pass_over_ids(begin, self._attempt.request)
        call = self._waiting[begin.call] = _Call(begin)
        self._claim(call)

    def advance(self) -> None:
        """Goes on with the calls that were in doubt, and with those whose next try is due."""
        for call in list(self._waiting.values()):
            self._claim(call)
        for call, step in list(self._passed.values()):
            self._go_on(call, step)
        for call, step in list(self._pausing.values()):
            if step.due <= self._attempt.now() and not self._attempt.over:
                del self._pausing[call.begin.call]
                self._start_try(call, step)

    def _claim(self, call: _Call) -> None:
        if self._attempt.over:
            return
        begin = call.begin
        if found := self._ledger.find(begin):
            match, step = found
            if self._must_wait(call, match, step):
                return
            if match in ("doubtful", "taken"):
                return self._attempt.break_off(self._attempt, _doubt(begin, match, step))
            self._ledger.claim(step, group_of(begin), hints_of(begin))
            self._has_guessed |= match == "likely" and not begin.is_alone
            self._last_claim = time.monotonic()
        else:
            step = self._ledger.add(group_of(begin), hints_of(begin))
            step.lead = time.monotonic() - self._began
        del self._waiting[begin.call]
        if self._ledger.is_finished(step):
            self._reply(call, step, **({"output": step.output} if step.status == "done" else {"error": step.error}))
        else:
            self._held.add(step)
            self._go_on(call, step)

    def _must_wait(self, call: _Call, match: Match, step: StoredStep) -> bool:
        if match == "doubtful":
            return not call.begin.is_alone and self._may_yet_be_claimed(step, call.since)
        if match == "taken":
            return False
        # The step's last call is still open, and may yet bring its outcome.
        if step in self._held:
            return True
        if match != "likely":
            return False
        if not (call.begin.is_alone or self._has_guessed) and self._may_yet_be_claimed(step, call.since):
            return True
        # Equal calls take their steps in order.
        return call is not next(each for each in self._waiting.values() if group_of(each.begin) == group_of(call.begin))

    def _may_yet_be_claimed(self, step: StoredStep, since: float) -> bool:
        patience = min(_LEAST_PATIENCE_SECONDS + step.lead, _MOST_PATIENCE_SECONDS)
        return time.monotonic() - max(self._last_claim, since) < patience

    def _go_on(self, call: _Call, step: StoredStep) -> None:
        """Goes on with an unfinished step, unless the agent is expected to give it up again."""
        self._passed.pop(call.begin.call, None)
        if not self._ledger.was_passed(step):
            if step.status == "pausing":
                self._pausing[call.begin.call] = (call, step)
            else:
                self._start_try(call, step)
        elif self._may_yet_be_claimed(step, call.since + step.waited):
            self._passed[call.begin.call] = (call, step)
        else:
            problem = (
                f'An earlier run gave the step "{step.name}" up and went on, and this run still waits for it. '
                "It was not run. Give the step a timeout of its own, whose error is stored."
            )
            self._attempt.break_off(self._attempt, RuntimeError(problem))

    def _start_try(self, call: _Call, step: StoredStep) -> None:
        if step.status == "reopened" or not step.tries:
            step.started = self._attempt.now()
        if step.status in ("failed", "reopened"):
            step.forgiven_errors = step.errors
        step.status = "running"
        step.abandoned_after = 0
        step.tries += 1
        step.parent_errors = self._ledger.errors_of(step.parent)
        self._ledger.release_children(step)
        self._working[call.begin.call] = (call, step)
        self._reply(call, step, run={"idempotency_key": step.idempotency_key, "number": step.tries})

    def end(self, end: Proto) -> None:
        if end.abandoned:
            self._abandon(end.call)
        elif end.left:
            self._ledger.offer_to_equals(self._working[end.call][1])
        elif not end.stopped:
            self._end_try(end)

    def _abandon(self, number: int) -> None:
        self._waiting.pop(number, None)
        for calls in (self._working, self._pausing, self._passed):
            if number in calls:
                call, step = calls.pop(number)
                self._held.discard(step)
                self._ledger.offer_to_equals(step)
                if not step.abandoned_after:
                    step.abandoned_after = len(self._task.steps)
                    step.waited = time.monotonic() - call.since

    def _end_try(self, end: Proto) -> None:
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
                call.keeps_turn = end.keeps_turn
                self._pausing[end.call] = (call, step)
                return
        self._held.discard(step)
        self._on_finished(step)
        self._reply(call, step, recorded=True)

    def add_usage(self, usage: Proto) -> None:
        if not usage.step:
            # After a step, the numbers may be from its stored result, which each wake gets again.
            wake = None if self._has_calls else self._attempt.request.wakes
            group = (0, usage.model, f"usage {usage.input_tokens} {usage.output_tokens} {wake}")
            if step := self._ledger.first_unclaimed(group, []):
                return self._ledger.claim(step, group, [])
            self._ledger.add(group, []).status = "done"
        self._task.usage.append((usage.model, usage.input_tokens, usage.output_tokens))

    def _reply(self, call: _Call, step: StoredStep, **fields: Any) -> None:
        reply = schema.StepReply(call=call.begin.call, number=step.number, **fields)
        asyncio.get_running_loop().call_soon(self._attempt.deliver_step_reply, reply)


def _pause(begin: Proto, errors: int) -> float:
    doubled: float = begin.backoff_seconds * 2.0 ** min(errors - 1, 64)
    return float(min(doubled, begin.max_backoff_seconds)) * random.uniform(2 / 3, 4 / 3)


def _doubt(begin: Proto, match: Match, step: StoredStep) -> RuntimeError:
    if match == "taken":
        problem = "was taken for an earlier call with the same arguments"
    elif step.has_key:
        problem = "had a key"
    else:
        problem = "had other arguments and no key" if begin.key else "had other arguments"
    return RuntimeError(
        f'The step "{begin.name}" cannot be told from step {step.number} of an earlier run, which {problem}. '
        "It was not run. Give the step a key that says which call it is, or move whatever changes between runs, "
        "such as the time, inside the step."
    )
