"""Write durable A2A agents in Python, and run them as workers of the a2ad server."""

from ._abandoned import AbandonedSteps
from ._base_turn import Outcome
from ._children import Child
from ._files import File
from ._step import Step
from ._step_call import CurrentStep, current_step
from ._step_errors import StepError
from ._turn import BlockingTurn, Turn
from ._worker import run

__all__ = [
    "AbandonedSteps",
    "BlockingTurn",
    "Child",
    "CurrentStep",
    "File",
    "Outcome",
    "Step",
    "StepError",
    "Turn",
    "current_step",
    "run",
]
