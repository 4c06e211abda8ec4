"""A task as `a2ad.testing` keeps it in memory."""

import copy
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from . import _schema as schema
from ._attempt import log
from ._schema import Proto
from ._test_ledger import StoredStep, reopen_failure
from ._test_question import Question, admit_answer

_PLAIN_TEXT = ("text", "", "")
# A deadline that is this near may still come while the task is woken again and again.
_NEAR_SECONDS = 2


def new_id() -> str:
    return str(uuid.uuid4())


@dataclass(eq=False)
class StoredTask:
    # This is None for the agent under test.
    agent: str | None
    _task: Proto
    parent: "StoredTask | None" = None
    depth: int = 0
    detached: bool = False
    # The message of the call that made a child, without its id and role.
    called_with: Proto = None
    # This is false while the agent may still reply without a task.
    exists: bool = False
    checkpoint: str = ""
    children: dict[str, "StoredTask"] = field(default_factory=dict)
    steps: list[StoredStep] = field(default_factory=list)
    # The number of the step whose error the agent did not catch, 0 for another error, or None if it did not raise.
    failed_step: int | None = None
    # The model, the input tokens and the output tokens of each call that counts.
    usage: list[tuple[str, int, int]] = field(default_factory=list)
    # The key of the child that this one goes on from.
    retry_of: str | None = None
    # The request of the current or the next turn.
    request: Proto = None
    is_due: bool = False
    # The terms of the open question.
    question: Question | None = None
    # The wait of a parked task, or for a question's deadline. Its seconds count down.
    wait: Proto = None
    # How many timers in a row have counted down to the same moment of the real clock.
    waits_for_one_moment: int = 0
    # The seconds of the last timer, and the real time at which it would have ended.
    _last_seconds: float = 0
    _last_moment: float = 0
    # These say what children have done since the task was last woken from a wait for them.
    has_news: bool = False
    has_question: bool = False
    # The chunks that continue each artifact's last part. Joining them one by one would take quadratic time and memory.
    _tails: dict[str, list[bytes]] = field(default_factory=dict)
    # The status that the latest message answered.
    _answered: Proto = None
    # The answers from the parent that had an id and were taken, each serialized with that id.
    _taken_answers: set[bytes] = field(default_factory=set)

    @property
    def task(self) -> Proto:
        for artifact in self._task.artifacts:
            self._join_tail(artifact)
        return self._task

    def outline(self, messages: int = 0) -> Proto:
        """Returns the task with no artifacts, and with at most this many of its last messages."""
        task = self._task
        history = task.history[-messages:] if messages else ()
        metadata = task.metadata if task.HasField("metadata") else None
        return schema.Task(
            id=task.id, context_id=task.context_id, status=task.status, history=history, metadata=metadata
        )

    def before_message(self) -> Proto:
        """Returns the task as it was before the latest message, for a turn that has not yet begun."""
        task = copy.deepcopy(self.task)
        task.status.CopyFrom(self._answered)
        del task.history[-1]
        return task

    @property
    def state(self) -> int:
        return int(self._task.status.state)

    @property
    def is_settled(self) -> bool:
        return self.state in schema.ENDED or self.state in schema.ASKING

    def tree(self) -> Iterator["StoredTask"]:
        yield self
        for child in self.children.values():
            if child.parent is self:
                yield from child.tree()

    def receive(self, message: Proto, caller: str) -> None:
        """Takes a first message or an answer, which makes a turn due. It raises if the question's terms refuse that."""
        answered_by = caller if self.state in schema.ASKING else ""
        if self.question:
            admit_answer(self.question, self._task.status.message.message_id, message, caller, self.request.caller)
            if self.question.approvers:
                caller = self.request.caller
        self.wait = None
        message.role, message.message_id = schema.ROLE_USER, message.message_id or new_id()
        message.context_id = self._task.context_id
        if self._task.history:
            message.task_id = self._task.id
        self.request = schema.TurnRequest(message=message, task_id=self._task.id, caller=caller, attempt=1)
        self.request.answered_by = answered_by
        # The server counts all events, but any number that grows with each message does as well.
        self.request.message_position = len(self._task.history)
        self._answered = copy.deepcopy(self._task.status)
        self.set_status(schema.WORKING)
        self._task.history.append(message)
        self.is_due = True

    def receive_from_parent(self, answer: Proto, caller: str) -> None:
        """Takes an answer if the task is asking, unless it has taken one with the same id and content."""
        if self.state not in schema.ASKING:
            return
        for name in ("role", "task_id", "context_id"):
            answer.ClearField(name)
        serialized = answer.SerializeToString(deterministic=True) if answer.message_id else None
        if serialized in self._taken_answers:
            return
        try:
            self.receive(answer, caller)
        except (PermissionError, ValueError) as error:
            log.warning("a child's question does not take its parent's answer: %s", error)
            return
        if serialized:
            self._taken_answers.add(serialized)

    def retried(self, key: str) -> "StoredTask":
        """Returns a new task that goes on from this child's failed step. Its failed children do so too."""
        task = copy.deepcopy(self.task)
        task.id = new_id()
        retry = StoredTask(self.agent, task, self.parent, self.depth, self.detached, self.called_with, exists=True)
        retry.retry_of = key
        retry.checkpoint = self.checkpoint
        retry._answered = self._answered
        retry.request = copy.deepcopy(self.request)
        retry.request.task_id = task.id
        retry.request.attempt += 1
        if retry.request.message.task_id:
            retry.request.message.task_id = task.id
        retry.steps = copy.deepcopy(self.steps)
        retry.request.retried_task_ids.append(self._task.id)
        reopen_failure(retry.steps, self.request.message_position, self.failed_step)
        for child_key, child in self.children.items():
            goes_on = child.state in schema.ENDED and child.state != schema.COMPLETED and not child.detached
            is_replaced = any(other.retry_of == child_key for other in self.children.values())
            heir = retry.children[child_key] = child.retried(child_key) if goes_on and not is_replaced else child
            heir.retry_of = child.retry_of
            heir.parent = retry
        retry.set_status(schema.WORKING)
        retry.is_due = True
        return retry

    def park(self, wait: Proto) -> None:
        moment = time.time() + wait.seconds
        is_same_moment = _NEAR_SECONDS < wait.seconds < self._last_seconds and abs(moment - self._last_moment) < 1
        was_skipped = self.request.woken_by == schema.WOKEN_BY_TIMER
        self.waits_for_one_moment = self.waits_for_one_moment + 1 if is_same_moment and was_skipped else 0
        self._last_seconds = wait.seconds
        self._last_moment = moment
        self.wait = wait

    def start_deadline(self) -> None:
        if self.question and self.question.timeout is not None:
            self.wait = schema.Wait(seconds=self.question.timeout)

    def wake_if_due(self) -> None:
        if self.wait is None:
            return
        if self.wait.children and self._children_end_wait():
            self.request.woken_by = schema.WOKEN_BY_CHILDREN
        elif not self.wait.HasField("seconds") or self.wait.seconds > 0:
            return
        elif self.question:
            self.request.woken_by = schema.WOKEN_BY_TIMEOUT
            self.request.answered_by = ""
            self.set_status(schema.WORKING)
        else:
            self.request.woken_by = schema.WOKEN_BY_TIMER
        if self.wait.children:
            self.has_news = self.has_question = False
        self.request.wakes += 1
        self.request.attempt, self.wait, self.is_due = 1, None, True

    def _children_end_wait(self) -> bool:
        working = any(not child.is_settled for child in self.children.values())
        asking = any(child.state in schema.ASKING for child in self.children.values())
        if self.has_news and (self.wait.children == schema.ANY_CHILD or not working):
            return True
        return self.has_question if asking else not working

    def set_status(self, state: int, message: Proto = None) -> None:
        self.question = None
        self._task.ClearField("status")
        self._task.status.state = state
        if message is not None and message.parts:
            message.role = "ROLE_AGENT"
            message.message_id = message.message_id or new_id()
            self._task.status.message.CopyFrom(message)
            self._task.history.append(message)

    def update_artifact(self, update: Proto) -> None:
        new = update.artifact
        new.artifact_id = new.artifact_id or new_id()
        old = next((artifact for artifact in self._task.artifacts if artifact.artifact_id == new.artifact_id), None)
        if old is None:
            self._task.artifacts.append(new)
        elif not update.append:
            self._tails.pop(new.artifact_id, None)
            old.CopyFrom(new)
        else:
            for part in new.parts:
                if update.last_chunk and _kind(part) == _PLAIN_TEXT and not part.text:
                    continue
                if old.parts and _continues(old.parts[-1], part):
                    self._tails.setdefault(new.artifact_id, []).append(part.raw or part.text.encode())
                else:
                    self._join_tail(old)
                    old.parts.append(part)

    def _join_tail(self, artifact: Proto) -> None:
        if tail := b"".join(self._tails.pop(artifact.artifact_id, ())):
            last = artifact.parts[-1]
            if last.HasField("raw"):
                last.raw += tail
            else:
                last.text += tail.decode()


def _continues(last: Proto, part: Proto) -> bool:
    """Says whether the server joins these parts."""
    kind = _kind(part)
    return kind == _kind(last) and (kind == _PLAIN_TEXT or (kind[0] == "raw" and bool(part.filename)))


def _kind(part: Proto) -> tuple[str | None, str, str]:
    """A part with metadata is of no kind, and so is never joined."""
    return None if part.HasField("metadata") else part.WhichOneof("content"), part.filename, part.media_type
