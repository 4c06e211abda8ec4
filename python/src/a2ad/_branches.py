"""Names a turn's asyncio tasks by the order of their creation, which is the same however fast each one runs."""

import asyncio
import hashlib
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ._step_call import CurrentStep, running_try


@dataclass
class _Branch:
    path: str = ""
    inside: CurrentStep | None = None
    # Tasks are counted for each try and each coroutine function, since a rerun skips those of steps, and a library
    # may start its own in only one run.
    started: Counter[tuple[CurrentStep | None, str]] = field(default_factory=Counter)


_branch: ContextVar[_Branch | None] = ContextVar("a2ad_branch", default=None)


def name_branches() -> None:
    """Makes the current task the root of a turn's branches."""
    loop = asyncio.get_running_loop()
    factory = loop.get_task_factory()
    if getattr(factory, "func", None) is not _create_task:
        loop.set_task_factory(partial(_create_task, factory))
    _branch.set(_Branch())


def branch_path() -> str:
    """The path starts at the innermost step's try, or else at the turn."""
    branch = _branch.get()
    return branch.path if branch and branch.inside is running_try.get() else ""


def _create_task(factory: Any, loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> Any:
    child = None
    if parent := _branch.get():
        inside = running_try.get()
        name = getattr(work, "__qualname__", "")
        parent.started[inside, name] += 1
        path = f"{branch_path()}/{name}#{parent.started[inside, name]}"
        child = _Branch(hashlib.sha256(path.encode()).hexdigest()[:16], inside)
    # A new task copies the current context.
    token = _branch.set(child)
    try:
        return factory(loop, work, **options) if factory else asyncio.Task(work, loop=loop, **options)
    finally:
        _branch.reset(token)
