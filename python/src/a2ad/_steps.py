"""What one attempt knows of all its steps: which are open, which have raised, and when the turn may end."""

import asyncio
import contextlib
import threading

from ._attempt import Attempt, log
from ._identity import Repeats, Surroundings
from ._lifetimes import LongLived
from ._loop import attempt_of
from ._release_2 import OldResults
from ._schema import JsonObject
from ._step_call import CurrentStep, StepCall, running_try, usage_fields
from ._threads import program_threads

# Once the agent has returned or raised, the tries that are still running get this long to be recorded.
_FINISH_SECONDS = 30.0
# After this many wakes, a stored error that is raised again looks like a poll.
_POLLING_WAKES = 2
_MOST_WARNINGS = 1000

_warned_names: set[str] = set()


class Steps:
    def __init__(self, attempt: Attempt, old_results: OldResults) -> None:
        self.attempt = attempt
        self.old_results = old_results
        self.repeats = Repeats()
        task_ids = [attempt.request.task_id, *attempt.request.retried_task_ids]
        self.surroundings = Surroundings(task_ids, LongLived(attempt.agent))
        self.has_calls = False
        self.has_tried = False
        # This is the name of the last step whose stored error was raised again.
        self.replayed_error: str | None = None
        self._is_finishing = False

    def enclosing_try(self) -> CurrentStep | None:
        current = running_try.get()
        return current if current and current._call.attempt is self.attempt else None

    def open(self, fields: JsonObject, enclosing: CurrentStep | None, branch: object = None) -> StepCall:
        """`branch` is the asyncio task or the thread that waits for the call."""
        self.attempt.check_running()
        if not self.attempt.has_steps:
            raise RuntimeError("this server is too old to run steps: upgrade it before its workers")
        parent = enclosing._call if enclosing else None
        if not self.may_try(parent) or (enclosing and enclosing._has_timed_out):
            raise asyncio.CancelledError
        self.has_calls = True
        # Only a call that may find an earlier run's step has anything to wait for.
        if self.attempt.request.HasField("task") or (enclosing and enclosing.attempt > 1):
            fields["is_alone"] = self._is_alone(parent, isinstance(branch, threading.Thread))
        return StepCall(self.attempt, fields, parent, branch)

    def may_try(self, parent: StepCall | None) -> bool:
        """Once the agent is done, only the steps inside a running try may go on."""
        return not self._is_finishing or (parent is not None and parent.is_trying)

    def _is_alone(self, parent: StepCall | None, is_from_thread: bool) -> bool:
        ancestors = 0
        while parent:
            ancestors += parent.is_open
            parent = parent.parent
        if len(self.attempt.step_calls) > ancestors:
            return False
        if not program_threads() <= self.attempt.earlier_threads:
            return False
        if attempt_of(asyncio.current_task()) is not self.attempt:
            return False
        return sum(attempt_of(task) is self.attempt for task in asyncio.all_tasks()) <= 1 + is_from_thread

    async def add_usage(self, model: str, input_tokens: int, output_tokens: int) -> None:
        enclosing = self.enclosing_try()
        usage = usage_fields(model, input_tokens, output_tokens, enclosing._call.number if enclosing else 0)
        self.attempt.check_running()
        self.attempt.report(usage=usage)
        await self.attempt.pace()

    async def finish(self) -> None:
        """Lets the running tries end, since their calls are being made and a rerun would make them again."""
        self._is_finishing = True
        calls = self.attempt.step_calls
        for call in list(calls.values()):
            if not call.is_trying and not self.may_try(call.parent):
                call.abandon()
        if not calls:
            return
        closed = asyncio.Event()
        self.attempt.on_step_closed = lambda: None if calls else closed.set()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(closed.wait(), _FINISH_SECONDS)
        if calls:
            names = ", ".join(sorted({repr(call.name) for call in calls.values()}))
            log.warning(
                "task %s ends its turn while steps still run, unrecorded: %s", self.attempt.request.task_id, names
            )

    def warn_of_polling(self) -> None:
        """Is called when the turn waits again."""
        name = self.replayed_error
        if name is None or self.has_tried or self.attempt.request.wakes < _POLLING_WAKES:
            return
        if name not in _warned_names and len(_warned_names) < _MOST_WARNINGS:
            _warned_names.add(name)
            log.warning(
                "the step %r of task %s has raised its stored error again, and the turn waits again with no new step. "
                "A step that has failed is not called again: to poll, give it key=turn.wakes, or attempts",
                name,
                self.attempt.request.task_id,
            )
