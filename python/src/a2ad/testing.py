"""Runs an agent without a server.

result = a2ad.testing.send(shout, "hi")
assert result.text == "HI"
"""

import asyncio
import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _release_2
from . import _schema as schema
from ._agent import Agent
from ._checkpoint import Checkpoint
from ._children import Child, read_child
from ._names import message_number
from ._private_json import decode, encode, to_text
from ._result_classes import ImportedClasses
from ._schema import JsonObject
from ._test_faults import Faults
from ._test_question import Question
from ._test_server import Memories, Server
from ._test_task import StoredTask, new_id

__all__ = ["Question", "Result", "expire", "expire_async", "send", "send_async"]


@dataclass(frozen=True, kw_only=True)
class Result:
    """What one message's turn, and the wakes that followed it, have left behind."""

    text: str
    """The text that the turn put into artifacts. If there is none, the text of its reply, question or reason."""
    reply: str | None
    """The text of the reply, which may be empty, if the task has completed. Otherwise None."""
    message: JsonObject | None
    """The reply, question or reason that ended the turn."""
    question: Question | None
    """The terms of the task's question, or None if it is not input-required."""
    state: str
    """The task's state, such as `TASK_STATE_INPUT_REQUIRED`. A direct reply counts as `TASK_STATE_COMPLETED`."""
    task: JsonObject | None
    """The whole task, or None after a direct reply."""
    memory: JsonObject
    """The conversation's memory."""
    steps: JsonObject
    """The results of the turn's steps."""
    children: dict[str, Child]
    """The task's children."""
    usage: dict[str, dict[str, int]]
    """The `input_tokens` and `output_tokens` of each model, summed over the task and its descendants."""
    errors: list[BaseException]
    """The errors that have failed the task or its descendants, if `raise_errors` was false."""
    _context_id: str = field(repr=False)
    _tasks: list[StoredTask] = field(repr=False)
    _agents: Mapping[str, Agent] = field(repr=False)
    _memories: Memories = field(repr=False)
    _skipped: float = field(repr=False)


def send(agent: Agent, message: str | JsonObject, **options: Any) -> Result:
    """Sends one message on a new event loop. It takes the options of `send_async`."""
    return asyncio.run(send_async(agent, message, **options))


async def send_async(
    agent: Agent,
    message: str | JsonObject,
    *,
    after: Result | None = None,
    agents: Mapping[str, Agent] | None = None,
    memory: JsonObject | None = None,
    steps: JsonObject | None = None,
    caller: str = "anonymous",
    metadata: JsonObject | None = None,
    crash_after: str | int | None = None,
    crash_after_every_step: bool = False,
    raise_errors: bool = True,
) -> Result:
    """Sends one message, and returns once the task has ended or asks a question.

    Whatever an agent raises is raised here, and `unavailable` and `cut_short` raise RuntimeError. So do a refused call
    and a wait that nothing can end. Timers run in real time while a turn is busy, and otherwise pass at once, in order.
    That moves `turn.now()` on, but not `time.time()`.

    An answer from a caller who is not among the question's approvers raises PermissionError, and one that does not fit
    its schema raises ValueError. The question in `after` can still be answered then.

    Args:
        agent: Anything that `a2ad.run` takes.
        message: Text, or a Message in A2A's JSON form. Its id and role may be left out.
        after: The result whose conversation goes on. If its task waits for the client, this message is the answer.
        agents: The agents that may be called, by their names. The default is those of `after`.
        memory: The conversation's memory, in place of what `after` has left.
        steps: Results that an earlier attempt has stored. They make this turn a rerun.
        caller: Who is calling. For an answer, it becomes `turn.answered_by`.
        metadata: The request's metadata.
        crash_after: The turn crashes and runs again once the outcome of this step is stored: each step of this name,
            or the task's step of this number. If there is no such step, RuntimeError is raised.
        crash_after_every_step: Likewise for all steps, those of children included.
        raise_errors: If this is false, an agent's error fails its task, as it does on the server.
    """
    given = {"parts": [{"text": message}]} if isinstance(message, str) else message
    sent = schema.from_plain(schema.Message, {"contextId": after._context_id if after else new_id()} | given)
    others = list(after._tasks) if after else []
    if others and others[0].state in schema.ASKING:
        root = copy.deepcopy(others.pop(0))
    else:
        root = StoredTask(None, schema.Task(id=new_id(), context_id=sent.context_id))
    root.receive(sent, caller)
    root.request.metadata.CopyFrom(schema.from_plain(schema.Struct, metadata or {}))
    if steps is not None:
        root.request.attempt, root.exists = 2, True
    results = {key: encode(result, f"steps[{key!r}]", ImportedClasses()) for key, result in (steps or {}).items()}
    saved = Checkpoint(root.checkpoint).saved
    root.checkpoint = to_text(_release_2.with_results(saved, message_number(root.request), results))
    faults = Faults(crash_after, crash_after_every_step, raise_errors)
    return await _run(agent, root, others, after, agents, memory, faults)


def expire(agent: Agent, *, after: Result, **options: Any) -> Result:
    """Lets a question's deadline pass, on a new event loop. It takes the options of `expire_async`."""
    return asyncio.run(expire_async(agent, after=after, **options))


async def expire_async(
    agent: Agent,
    *,
    after: Result,
    agents: Mapping[str, Agent] | None = None,
    memory: JsonObject | None = None,
    crash_after: str | int | None = None,
    crash_after_every_step: bool = False,
    raise_errors: bool = True,
) -> Result:
    """Leaves the question in `after` unanswered until its deadline, and returns once the task has ended or asks again.

    `turn.now()` moves on by the question's timeout. The other options are those of `send_async`.
    """
    if after.question is None:
        raise ValueError(f"no question can expire, since the task is {after.state}")
    if after.question.timeout is None:
        raise ValueError("the question has no deadline: give turn.ask a timeout")
    asking, *others = after._tasks
    root = copy.deepcopy(asking)
    root.start_deadline()
    faults = Faults(crash_after, crash_after_every_step, raise_errors)
    return await _run(agent, root, others, after, agents, memory, faults)


async def _run(
    agent: Agent,
    root: StoredTask,
    others: list[StoredTask],
    after: Result | None,
    agents: Mapping[str, Agent] | None,
    memory: JsonObject | None,
    faults: Faults,
) -> Result:
    before = copy.deepcopy(root.task).artifacts
    conversation = (None, root.task.context_id)
    if agents is None:
        agents = after._agents if after else {}
    if memory is None:
        memory = after.memory if after else {}
    memories = dict(after._memories) if after else {}
    memories[conversation] = to_text(encode(memory, "memory"))
    skipped = after._skipped if after else 0
    server = Server(root, agent, agents, [other.task for other in others], memories, skipped, faults)
    await server.run()
    if faults.crash_after is not None and not faults.crashes:
        raise RuntimeError(f"crash_after is {faults.crash_after!r}, but no such step has finished")

    task = root.task
    written = [schema.text_of(artifact.parts, "") for artifact in task.artifacts if artifact not in before]
    said = schema.text_of(task.status.message.parts)
    return Result(
        text="\n".join(filter(None, written)) or said,
        reply=said if root.state == schema.COMPLETED else None,
        message=schema.to_plain(task.status.message) or None,
        question=root.question,
        state=schema.state_name(root.state),
        task=schema.to_plain(task) if root.exists else None,
        memory=decode(json.loads(memories[conversation])),
        steps=_results_of(root),
        usage=_usage_of(root),
        errors=faults.errors,
        children={key: read_child(child.task) for key, child in sorted(root.children.items())},
        _context_id=task.context_id,
        _tasks=[root, *others] if root.exists else others,
        _agents=agents,
        _memories=memories,
        _skipped=server.skipped,
    )


def _results_of(task: StoredTask) -> JsonObject:
    own = [step for step in task.steps if step.position == task.request.message_position and not step.is_only_usage]
    done = [(step.name.replace("{task}", task.request.task_id), step.output) for step in own if step.status == "done"]
    return Checkpoint(task.checkpoint).results(done)


def _usage_of(root: StoredTask) -> dict[str, dict[str, int]]:
    totals: dict[str, dict[str, int]] = {}
    for task in root.tree():
        for model, input_tokens, output_tokens in task.usage:
            total = totals.setdefault(model, {"input_tokens": 0, "output_tokens": 0})
            total["input_tokens"] += input_tokens
            total["output_tokens"] += output_tokens
    return totals
