"""The stand-in for the server in `a2ad.testing`. It runs the turns of one task and of its descendants."""

import asyncio
import copy
import time
import weakref
from collections.abc import Mapping
from typing import TypeAlias

from . import _schema as schema
from ._agent import Agent, Runner, omits_past, run_turn, runner_for
from ._attempt import Attempt
from ._loop import current_attempt
from ._memory_use import uses_memory
from ._schema import Proto
from ._test_faults import Faults
from ._test_ledger import StoredStep
from ._test_memory import merged
from ._test_question import read_question, show_schema
from ._test_steps import TurnSteps
from ._test_task import StoredTask, new_id

# The JSON of each conversation's memory, by the agent's name and the context's id.
Memories: TypeAlias = dict[tuple[str | None, str], str]

_MAX_DEPTH = 8
# Idle time is skipped here, so an agent that always waits again would otherwise hang its test.
_MAX_WAKES = 10_000
# This many waits in a row for one moment of the real clock show a deadline that skipping cannot reach.
_MAX_WAITS_FOR_ONE_MOMENT = 20
# The server parks a turn whose steps all pause for this long, and runs it again from the top.
_LONG_PAUSE_SECONDS = 3.5
# A call in doubt, or a turn that works during a pause, is looked at this often.
_DOUBT_SECONDS = 0.02
_CLOCK_ADVICE = "a2ad.testing skips timers, which does not move time.time(), so keep a deadline with turn.now()"


class Server:
    def __init__(
        self,
        root: StoredTask,
        agent: Agent,
        agents: Mapping[str, Agent],
        others: list[Proto],
        memories: Memories,
        skipped: float,
        faults: Faults,
    ) -> None:
        self.faults = faults
        self.root = root
        self.runners: dict[str | None, Runner] = {name: runner_for(callee) for name, callee in agents.items()}
        self.runners[None] = runner_for(agent)
        self._agents = agents
        self._uses_memory: dict[str, bool] = {}
        self.others = others
        self.memories = memories
        # The seconds by which skipped timers have put the turns' clock ahead of the real one.
        self.skipped = skipped
        self.changed = asyncio.Event()
        self._turns: list[_Turn] = []
        self._counted_at = time.monotonic()

    async def run(self) -> None:
        """Returns once the root has ended or asks, and no turn is running."""
        try:
            while True:
                self.changed.clear()
                self.count_real_time()
                self._advance()
                if self.root.is_settled and self.root.wait is None and not self._turns:
                    return
                if all(turn.is_idle() for turn in self._turns) and self._skip_to_timer():
                    continue
                if not self._turns:
                    raise RuntimeError("the task would wait for ever: a child's question was left unanswered")
                await self._await_change_or_timer()
        finally:
            for turn in self._turns:
                turn.attempt.stop("canceled")
            await asyncio.gather(*(turn.work for turn in self._turns), return_exceptions=True)

    def _advance(self) -> None:
        for turn in [turn for turn in self._turns if turn.work.done()]:
            self._turns.remove(turn)
            turn.conclude()
        for stored in self.root.tree():
            if stored.state in schema.ENDED:
                for child in stored.children.values():
                    if not child.detached and child.state not in schema.ENDED:
                        child.set_status(schema.CANCELED)
                        child.wait, child.is_due = None, False
            stored.wake_if_due()
            if stored.request.wakes > _MAX_WAKES:
                raise RuntimeError(f"a task was woken {_MAX_WAKES} times, and still has not ended: {_CLOCK_ADVICE}")
            if stored.waits_for_one_moment > _MAX_WAITS_FOR_ONE_MOMENT:
                raise RuntimeError(f"a task waits for the same moment again and again: {_CLOCK_ADVICE}")
            if stored.is_due and not self._must_queue(stored):
                stored.is_due = False
                self._turns.append(_Turn(self, stored))
        for turn in self._turns:
            turn.advance()

    def _must_queue(self, stored: StoredTask) -> bool:
        """Says whether another turn holds the task's conversation. Each depth in a tree of tasks has its own line."""
        if stored.agent is None:
            return False
        conversation = (stored.agent, stored.request.message.context_id)
        if not any(turn.holds(conversation, stored.depth) for turn in self._turns):
            return False
        if stored.agent not in self._uses_memory:
            self._uses_memory[stored.agent] = uses_memory(self._agents[stored.agent])
        return self._uses_memory[stored.agent]

    def _timers(self) -> list[Proto]:
        return [each.wait for each in self.root.tree() if each.wait is not None and each.wait.HasField("seconds")]

    def _next_timer(self) -> float | None:
        now = time.time() + self.skipped
        dues = [turn.steps.next_due() for turn in self._turns if not turn.attempt.over]
        pauses = [max(due - now, 0) for due in dues if due is not None]
        return min([*(timer.seconds for timer in self._timers()), *pauses], default=None)

    def _count_down(self, passed: float) -> None:
        for timer in self._timers():
            timer.seconds = timer.seconds - passed if timer.seconds > passed else 0

    def count_real_time(self) -> None:
        """Takes the time since the last count off every timer."""
        before, self._counted_at = self._counted_at, time.monotonic()
        self._count_down(self._counted_at - before)

    def _skip_to_timer(self) -> bool:
        """Moves on to the next timer. Returns false if there is none."""
        if (seconds := self._next_timer()) is not None:
            for turn in self._turns:
                turn.park_if_pausing_long()
            self._count_down(seconds)
            self.skipped += seconds
        return seconds is not None

    async def _await_change_or_timer(self) -> None:
        is_polled = any(turn.steps.has_doubts or turn.steps.keeps_turn for turn in self._turns)
        seconds = _DOUBT_SECONDS if is_polled else self._next_timer()
        alarm = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self.changed.set)
        try:
            await self.changed.wait()
        finally:
            if alarm:
                alarm.cancel()


class _Turn:
    """Runs one turn, and applies its reports to its task."""

    # This is the default of the server's --max-request-size.
    size_limit = 16 << 20
    has_steps = True

    def __init__(self, server: Server, stored: StoredTask) -> None:
        self._server = server
        self._stored = stored
        self._conversation = (stored.agent, stored.request.message.context_id)
        self._others = server.others if stored is server.root else []
        request = copy.deepcopy(stored.request)
        request.checkpoint, request.memory = stored.checkpoint, server.memories.get(self._conversation, "")
        runner = server.runners[stored.agent]
        if stored.exists and omits_past(runner):
            request.task.CopyFrom(stored.outline())
        elif request.message_position:
            request.task.CopyFrom(stored.before_message())
        # The keys of the children that the turn awaits in place.
        self.awaited: list[str] = []
        self.attempt = Attempt(request, self)
        self.steps = TurnSteps(self.attempt, stored, self._crash_if_asked)
        self._broken_off: BaseException | None = None
        self._runs_again = False
        self.work = asyncio.ensure_future(self._run(runner))
        self.work.add_done_callback(lambda _: server.changed.set())
        self.attempt.interrupt = self.work.cancel
        self.attempt.break_off = self._break_off

    async def _run(self, runner: Runner) -> None:
        current_attempt.set(weakref.ref(self.attempt))
        try:
            await run_turn(runner, self.attempt)
        except Exception as error:
            if self._server.faults.raise_errors and not self._runs_again:
                raise
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self.attempt.over:
            self._server.faults.errors.append(error)
            self.attempt.fail(repr(error), error)

    def _break_off(self, attempt: Attempt, error: BaseException) -> None:
        if self._server.faults.raise_errors:
            self._broken_off = error
            attempt.stop("failed")
        else:
            self._fail(error)
            attempt.stop_reason = "failed"
            attempt.interrupt()

    def conclude(self) -> None:
        """Is called once the agent's coroutine has ended. It raises what the test is to see."""
        if not (self.attempt.stop_reason and self.work.cancelled()):
            self.work.result()
        if self._broken_off:
            raise self._broken_off
        if self._runs_again and not self._stored.is_settled:
            self._stored.request.attempt += 1
            self._stored.is_due = True

    def _crash_if_asked(self, step: StoredStep) -> None:
        if self._server.faults.crashes_after(step, self._stored is self._server.root):
            self._runs_again = True
            self.attempt.stop("disconnected")

    def holds(self, conversation: tuple[str, str], depth: int) -> bool:
        return self._conversation == conversation and self._stored.depth == depth and not self.attempt.over

    def is_idle(self) -> bool:
        """Says whether the turn only waits, for a child or for a step's next try."""
        is_waiting = bool(self.awaited) or self.steps.next_due() is not None
        return is_waiting and not self.steps.is_busy() and not self.attempt.over

    def park_if_pausing_long(self) -> None:
        due = self.steps.next_due()
        if due is not None and due - self.now() > _LONG_PAUSE_SECONDS and self.steps.parks():
            self._runs_again = True
            self.attempt.stop("superseded")

    def advance(self) -> None:
        """Stops the turn if its task was canceled, and hands it the awaited children that have settled."""
        if self._stored.state == schema.CANCELED:
            self.attempt.stop("canceled")
        self.steps.advance()
        for key in [key for key in self.awaited if self._child(key).is_settled]:
            self.awaited.remove(key)
            self.attempt.settle_child(key, copy.deepcopy(self._child(key).task))

    async def pace(self) -> None:
        await asyncio.sleep(0)

    def now(self) -> float:
        return time.time() + self._server.skipped

    def send(self, report: bytes) -> None:
        was_settled = self._stored.is_settled
        self._apply(schema.Report.FromString(report))
        if self._stored.is_settled and not was_settled and (parent := self._stored.parent):
            parent.has_news = True
            parent.has_question |= self._stored.state in schema.ASKING

    def _apply(self, report: Proto) -> None:
        stored, action = self._stored, report.WhichOneof("action")
        if report.memory:
            memories = self._server.memories
            current = memories.get(self._conversation, "")
            memories[self._conversation] = merged(self.attempt.request.memory, current, report.memory)
        if report.checkpoint:
            stored.checkpoint, stored.exists = report.checkpoint, True
        if action == "query":
            children = {key: child.task for key, child in stored.children.items() if report.query.children}
            self.attempt.answer(schema.Answer(tasks=self._find(report.query), children=children))
        elif action in ("begin_step", "end_step", "usage"):
            handlers = {"begin_step": self.steps.begin, "end_step": self.steps.end, "usage": self.steps.add_usage}
            handlers[action](getattr(report, action))
            self._server.changed.set()
        elif action == "error":
            stored.exists = True
            stored.failed_step = report.failed_step
            stored.set_status(schema.FAILED, schema.Message(parts=[{"text": "The agent failed."}]))
        elif action in ("unavailable", "cut_short"):
            raise RuntimeError(f"the agent returned {action}: {getattr(report, action)}")
        elif report.event.HasField("message"):
            stored.set_status(schema.COMPLETED, report.event.message)
        elif action is not None:
            stored.exists = True
            if report.event.HasField("artifact_update"):
                stored.update_artifact(report.event.artifact_update)
            elif report.event.HasField("status_update"):
                update = report.event.status_update
                if update.status.state == schema.INPUT_REQUIRED:
                    self._ask(update.status.message, report.question)
                else:
                    stored.set_status(update.status.state, update.status.message)
                for key, value in update.metadata.fields.items():
                    stored.task.metadata.fields[key].CopyFrom(value)
            elif action in ("call", "retry_child", "answer_child", "await_child", "wait"):
                self._apply_command(action, report)
            elif stored.state != schema.AUTH_REQUIRED:
                stored.set_status(schema.COMPLETED)

    def _ask(self, message: Proto, terms: Proto) -> None:
        question = read_question(terms)
        if question.schema is not None:
            show_schema(message, question.schema)
        self._stored.set_status(schema.INPUT_REQUIRED, message)
        self._stored.question = question
        # The test itself decides whether the root's question is answered in time.
        if self._stored is not self._server.root:
            self._server.count_real_time()
            self._stored.start_deadline()

    def _apply_command(self, action: str, report: Proto) -> None:
        if action == "call":
            self._call(report.call)
        elif action == "retry_child":
            self._retry_child(report.retry_child.key, report.retry_child.new_key)
        elif action == "wait":
            # The time before this wait must not count against it.
            self._server.count_real_time()
            self._stored.park(report.wait)
        elif action == "await_child":
            self._child(report.await_child)
            self.awaited.append(report.await_child)
        else:
            child = self._child(report.answer_child.key)
            child.receive_from_parent(report.answer_child.message, self._stored.request.caller)
        self._server.changed.set()

    def _call(self, call: Proto) -> None:
        parent = self._stored
        called_with = copy.deepcopy(call.message)
        called_with.ClearField("message_id")
        called_with.ClearField("role")
        if earlier := parent.children.get(call.key):
            if (earlier.agent, earlier.called_with) != (call.agent, called_with):
                advice = "give this one a key of its own"
                raise RuntimeError(f'the key "{call.key}" already names a different call; {advice}')
            return
        if call.agent not in self._server.runners:
            raise RuntimeError(f"the agent called {call.agent!r}: pass it to send, as agents={{{call.agent!r}: ...}}")
        if parent.depth >= _MAX_DEPTH:
            raise RuntimeError(f"the limit of {_MAX_DEPTH} levels of children is reached")
        task = schema.Task(id=new_id(), context_id=call.message.context_id or new_id())
        child = parent.children[call.key] = StoredTask(call.agent, task, parent, parent.depth + 1, call.detached)
        child.called_with = called_with
        child.receive(call.message, parent.request.caller)

    def _retry_child(self, key: str, new_key: str) -> None:
        child = self._child(key)
        if earlier := self._stored.children.get(new_key):
            if earlier.retry_of != key:
                raise RuntimeError(f'the key "{new_key}" already names a different call')
        elif child.state not in schema.ENDED or child.state == schema.COMPLETED:
            raise RuntimeError(f"the child {key!r} cannot be retried, since it has not ended without success")
        else:
            self._stored.children[new_key] = child.retried(key)

    def _child(self, key: str) -> StoredTask:
        if key not in self._stored.children:
            raise RuntimeError(f"the agent named the child {key!r}, but no call has that key")
        return self._stored.children[key]

    def _find(self, query: Proto) -> list[Proto]:
        stored = self._stored
        if query.HasField("history"):
            return [stored.outline(query.history if stored.exists else 0)]
        if query.context_tasks:
            return self._others[: query.context_tasks]
        if query.HasField("artifacts_named"):
            return [
                schema.Task(id=task.id, artifacts=[artifact])
                for task in self._others
                for artifact in task.artifacts
                if artifact.name == query.artifacts_named
            ]
        wanted = self.attempt.request.message.reference_task_ids if query.referenced_tasks else [query.task_id]
        own = [stored.task] if stored.exists and stored.request.task_id in wanted else []
        return own + [task for task in self._others if task.id in wanted]
