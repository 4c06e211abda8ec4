"""The tasks that a turn starts with other agents, and its waits for them."""

import math
import re
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from . import _schema as schema
from ._attempt import Attempt
from ._files import File, files_of
from ._schema import JsonObject, Proto
from ._text import well_formed

_AWAITED = {None: 0, "any": schema.ANY_CHILD, "all": schema.ALL_CHILDREN}
# A retry's key ends with this and a number, which no key of the agent's own does by chance.
_RETRY_MARK = "#a2ad-retry-"


@dataclass(frozen=True, kw_only=True)
class Child:
    """A task that a call has made, as it was at one moment."""

    id: str
    """The task's id."""
    state: str
    """The task's state, such as `TASK_STATE_COMPLETED`."""
    text: str
    """The text of its artifacts. If there is none, the text of its reply, question, reason or progress message."""
    reply: str | None
    """The text of its last status message, which may be empty, if it has completed. Otherwise None."""
    question: str | None
    """The text of its question or its request for credentials, or None if it waits for neither."""
    reason: str | None
    """The text of its status message, which may be empty, if it has ended without succeeding. Otherwise None."""
    ended: bool
    """Whether it has completed, failed, been rejected or been canceled."""
    succeeded: bool
    """Whether it has completed."""
    data: list[Any] = field(repr=False)
    """The data values of its artifacts. If there are none, those of its status message."""
    files: list[File] = field(repr=False)
    """The files of its artifacts. If there are none, those of its status message."""
    task: JsonObject = field(repr=False)
    """The whole task, in A2A's JSON form."""


def read_child(task: Proto) -> Child:
    state, said = task.status.state, schema.text_of(task.status.message.parts)
    written = [schema.text_of(artifact.parts, "") for artifact in task.artifacts]
    parts = [part for artifact in task.artifacts for part in artifact.parts]
    return Child(
        id=task.id,
        state=schema.state_name(state),
        text="\n".join(filter(None, written)) or said,
        reply=said if state == schema.COMPLETED else None,
        question=said if state in schema.ASKING else None,
        reason=said if state in schema.ENDED and state != schema.COMPLETED else None,
        ended=state in schema.ENDED,
        succeeded=state == schema.COMPLETED,
        data=schema.data_of(parts) or schema.data_of(task.status.message.parts),
        files=files_of(parts) or files_of(task.status.message.parts),
        task=schema.to_plain(task),
    )


class Children:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    async def call(self, key: str, agent: str, message: str | JsonObject, detached: bool) -> None:
        if not isinstance(agent, str):
            raise TypeError('a call names its agent as the server does, as in turn.call("a", "research", "tides")')
        call = {"key": _checked(key), "agent": agent, "message": _message(message), "detached": detached}
        self._attempt.command("a call", call=call)
        await self._attempt.pace()

    async def answer(self, key: str, message: str | JsonObject) -> None:
        self._attempt.command("an answer", answer_child={"key": _checked(key), "message": _message(message)})
        await self._attempt.pace()

    async def retry(self, key: str) -> str:
        key = _checked(key)
        numbered = re.fullmatch(rf"(.+){_RETRY_MARK}([1-9][0-9]{{0,8}})", key, re.DOTALL)
        new_key = f"{numbered[1]}{_RETRY_MARK}{int(numbered[2]) + 1}" if numbered else f"{key}{_RETRY_MARK}1"
        self._attempt.command("a child's key", retry_child={"key": key, "new_key": new_key})
        await self._attempt.pace()
        return new_key

    async def settled(self, key: str) -> Child:
        return read_child(await self._attempt.await_child(_checked(key)))

    async def read(self) -> dict[str, Child]:
        tasks = (await self._attempt.query(children=True)).children
        return {key: read_child(tasks[key]) for key in sorted(tasks)}


def wait_report(children: str | None, seconds: float | timedelta | None) -> JsonObject:
    if not isinstance(children, str | None) or children not in _AWAITED:
        raise ValueError(f'turn.wait takes children="all" or children="any", not {children!r}')
    if children is None and seconds is None:
        raise TypeError("turn.wait needs children=, seconds= or both")
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    if seconds is not None and (not isinstance(seconds, int | float) or math.isnan(seconds)):
        raise TypeError(f"turn.wait takes a number or a timedelta as seconds, not {seconds!r}")
    return {"children": _AWAITED[children], "seconds": seconds}


def _checked(key: str) -> str:
    if not isinstance(key, str) or not key:
        raise TypeError(f"a child's key must be a str that is not empty, but it is {key!r}")
    return well_formed(key)


def _message(message: str | JsonObject) -> Proto:
    if isinstance(message, str):
        return {"parts": [{"text": well_formed(message)}]}
    if not isinstance(message, dict) or not message.get("parts"):
        raise TypeError('a message to a child is a str, or a dict with parts such as {"parts": [{"data": ...}]}')
    return schema.from_plain(schema.Message, message)
