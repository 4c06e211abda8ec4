"""What `on_abandon` is told of a task."""

from typing import Any

from ._checkpoint import Checkpoint
from ._schema import Proto


class AbandonedSteps(dict[str, Any]):
    """The results of a task's latest steps, under `charge`, `charge#2` and so on."""

    _unfinished: tuple[tuple[str, str], ...] = ()

    @property
    def unfinished(self) -> list[tuple[str, str]]:
        """The name and the idempotency key of each step that was cut short, and so may have had its effect."""
        return list(self._unfinished)


def read_abandoned(abandoned: Proto) -> AbandonedSteps:
    named = [(step.name.replace("{task}", abandoned.task_id), step) for step in abandoned.steps]
    outputs = [(name, step.output) for name, step in named if step.output]
    steps = AbandonedSteps(Checkpoint(abandoned.checkpoint).results(outputs))
    steps._unfinished = tuple((name, step.idempotency_key) for name, step in named if not step.output)
    return steps
