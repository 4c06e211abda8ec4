"""Events that an executor sends after its question has ended the turn. They belong to the task's next turn."""

import copy
import json
import os
import uuid
from dataclasses import dataclass, field
from typing import Any

from ._attempt import log
from ._schema import Proto

_MAX_BYTES = 16 << 20
# An event takes about this much memory beside its content.
_EVENT_BYTES = 1024
_MAX_TASKS = 10_000
_NONCE = uuid.uuid4().hex
_KEY = "workLeftIn"


def work_left_here() -> str:
    """Returns a checkpoint which says that this process may get more of the task's output."""
    return json.dumps({_KEY: _this_process()})


def was_work_left(request: Proto) -> bool:
    return _left_in(request) is not None


def is_work_out_of_reach(request: Proto) -> bool:
    """Says whether the last turn's late events went to another process, or to an attempt that has been discarded."""
    return was_work_left(request) and (_left_in(request) != _this_process() or request.attempt > 1)


def _left_in(request: Proto) -> Any:
    saved = json.loads(request.checkpoint or "null")
    return saved.get(_KEY) if isinstance(saved, dict) else None


def _this_process() -> str:
    # Forked processes share the nonce.
    return f"{_NONCE}-{os.getpid()}"


@dataclass
class _Kept:
    # This is None once the events have been given up for lack of room.
    events: list[Any] | None = field(default_factory=list)
    size: int = 0


class LateEvents:
    def __init__(self) -> None:
        self._by_task: dict[str, _Kept] = {}
        self._size = 0

    def keep(self, task_id: str, event: Any, size: int) -> None:
        """Keeps an event. The tasks that have waited longest make room for it."""
        if task_id not in self._by_task:
            log.warning("task %s: keeping events that came after its question for its next turn here", task_id)
        kept = self._by_task.setdefault(task_id, _Kept())
        if kept.events is None:
            return
        kept.events.append(copy.deepcopy(event))
        kept.size += size + _EVENT_BYTES
        self._size += size + _EVENT_BYTES
        for oldest in self._by_task.values():
            if self._size <= _MAX_BYTES:
                break
            self._size -= oldest.size
            oldest.events = None
            oldest.size = 0
        if len(self._by_task) > _MAX_TASKS:
            self.take(next(iter(self._by_task)))

    def take(self, task_id: str) -> list[Any] | None:
        """Returns a task's events and forgets them, or returns None if they did not fit."""
        kept = self._by_task.pop(task_id, _Kept())
        self._size -= kept.size
        return kept.events
