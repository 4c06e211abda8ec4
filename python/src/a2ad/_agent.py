"""The kinds of agent, and the one way in which they are all run."""

import decimal
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias

from ._attempt import Attempt
from ._base_turn import Outcome
from ._executor import ExecutorRunner
from ._turn import BlockingTurn, Turn, function_runner


class Executor(Protocol):
    """An `AgentExecutor` of either line of the official SDK."""

    async def execute(self, context: Any, event_queue: Any, /) -> None: ...

    async def cancel(self, context: Any, event_queue: Any, /) -> None: ...


Agent: TypeAlias = (
    Callable[[Turn], Awaitable[Outcome | str | None]] | Callable[[BlockingTurn], Outcome | str | None] | Executor
)
Runner: TypeAlias = Callable[[Attempt], Awaitable[None]]


def runner_for(agent: Agent) -> Runner:
    if inspect.isclass(agent):
        raise TypeError(f"the agent is a class: pass an instance, as in {agent.__name__}()")
    if hasattr(agent, "execute") and hasattr(agent, "cancel"):
        return ExecutorRunner(agent)
    if inspect.isasyncgenfunction(agent) or inspect.isgeneratorfunction(agent):
        raise TypeError("the agent is a generator: stream with turn.write(text) instead of yield")
    if not callable(agent):
        raise TypeError(
            f"the agent is a {type(agent).__name__}: pass a function that takes a turn, or an AgentExecutor"
        )
    return function_runner(agent)


async def run_turn(runner: Runner, attempt: Attempt) -> None:
    """Runs a turn in the current asyncio task, which has its own copy of the context variables."""
    # Decimal's settings are changed in place, so without a copy one turn's rounding would become every turn's.
    decimal.setcontext(decimal.getcontext().copy())
    await runner(attempt)


def omits_past(runner: Runner) -> bool:
    """A function asks for its task's history and artifacts, but an executor expects them in its context."""
    return not isinstance(runner, ExecutorRunner)
