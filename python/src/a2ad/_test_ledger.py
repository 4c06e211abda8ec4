"""A task's steps as `a2ad.testing` keeps them, and the server's rule by which a call finds its own."""

import bisect
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from ._schema import Proto

# This is a step's parent, name and fingerprint.
Group = tuple[int, str, str]
Match = Literal["same", "unkeyed", "likely", "doubtful", "taken"]


@dataclass(eq=False)
class StoredStep:
    number: int
    # This is the position of the step's message.
    position: int
    group: Group
    # A hint that the call has changed is None.
    hints: list[str | None] = field(default_factory=list)
    # The seconds for which the turn had run when it made the call.
    lead: float = 0
    idempotency_key: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: Literal["running", "pausing", "done", "failed", "reopened"] = "running"
    output: str = ""
    error: Proto = None
    tries: int = 0
    errors: int = 0
    # These errors came before the step was reopened, and use up none of its attempts.
    forgiven_errors: int = 0
    parent_errors: int = 0
    # If the agent has given the call up, these are the last step's number by then and the seconds that it had waited.
    abandoned_after: int = 0
    waited: float = 0
    # These are times on the turns' clock.
    started: float = 0
    ended: float = 0
    due: float = 0

    @property
    def parent(self) -> int:
        return self.group[0]

    @property
    def name(self) -> str:
        return self.group[1]

    @property
    def is_only_usage(self) -> bool:
        return self.group[2].startswith("usage ")

    @property
    def has_key(self) -> bool:
        return self.group[2].startswith("key ")

    def has_firm_hints(self, hints: list[str], firm: int) -> bool:
        pairs = enumerate(zip(self.hints, hints, strict=False))
        return all(own in (None, other) for index, (own, other) in pairs if firm >> index & 1)

    def missed_hints(self, hints: list[str]) -> int:
        """Has a bit for each hint that differs from the call's, with the highest for the first."""
        pairs = enumerate(zip(self.hints, hints, strict=False))
        return sum(1 << (63 - index) for index, (own, other) in pairs if own not in (None, other))

    def has_hints(self, hints: list[str]) -> bool:
        is_as_long = len(self.hints) == len(hints)
        return is_as_long and all(own in (None, other) for own, other in zip(self.hints, hints, strict=True))


def group_of(begin: Proto) -> Group:
    return begin.parent, begin.name, f"key {begin.key}" if begin.key else f"arguments {begin.fingerprint}"


def hints_of(begin: Proto) -> list[str]:
    return [] if begin.key else list(begin.hints)


def pass_over_ids(begin: Proto, request: Proto) -> None:
    """The ids of the task and of those that it retries all count as the same text."""
    for name in ("name", "key", "fingerprint"):
        for task_id in (request.task_id, *request.retried_task_ids):
            setattr(begin, name, getattr(begin, name).replace(task_id, "{task}"))


def reopen_failure(steps: list[StoredStep], position: int, blamed: int | None) -> None:
    """Reopens the errors that ended after the failed step began. That is the `blamed` one, or else the last."""
    own = [step for step in steps if step.position == position and not step.is_only_usage]
    failed = next((step for step in reversed(own) if blamed in (None, step.number)), None)
    for step in own:
        if step.status == "pausing":
            step.forgiven_errors = step.errors
            step.due = 0
        elif step.status == "failed" and failed and step.ended >= failed.started:
            step.status = "reopened"


class Ledger:
    """One attempt's view of its message's steps. Each call claims one, and no other call gets that."""

    def __init__(self, steps: list[StoredStep], position: int) -> None:
        self._steps = steps
        self._position = position
        self._unclaimed: dict[Group, list[int]] = defaultdict(list)
        # This holds those of them that have run, by their parent, their name and whether they have a key.
        self._namesakes: dict[tuple[int, str, bool], set[int]] = defaultdict(set)
        # This holds the same steps by their parent.
        self._unreached: dict[int, set[int]] = defaultdict(set)
        # This holds the steps that calls with other hints have claimed.
        self._guessed: dict[Group, set[int]] = defaultdict(set)
        self._claimed_children: dict[int, set[StoredStep]] = defaultdict(set)
        for step in steps:
            if step.position == position:
                self._offer(step)

    def _offer(self, step: StoredStep) -> None:
        self.offer_to_equals(step)
        if not step.is_only_usage and step.status != "reopened":
            self._namesakes[step.parent, step.name, step.has_key].add(step.number)
            self._unreached[step.parent].add(step.number)

    def offer_to_equals(self, step: StoredStep) -> None:
        """Lets the next equal call claim a step whose own call the agent has given up."""
        if step.number not in self._unclaimed[step.group]:
            bisect.insort(self._unclaimed[step.group], step.number)
        self._guessed[step.group].discard(step.number)
        self._claimed_children[step.parent].discard(step)

    def first_unclaimed(self, group: Group, hints: list[str]) -> StoredStep | None:
        return next((step for step in map(self.get, self._unclaimed[group]) if step.has_hints(hints)), None)

    def find(self, begin: Proto) -> tuple[Match, StoredStep] | None:
        """Returns None for a new call."""
        group = group_of(begin)
        hints = hints_of(begin)
        if step := self.first_unclaimed(group, hints):
            return "same", step
        unkeyed = (begin.parent, begin.name, f"arguments {begin.fingerprint}")
        if begin.key and (step := self.first_unclaimed(unkeyed, list(begin.hints))):
            return "unkeyed", step
        for step in map(self.get, sorted(self._guessed[group])):
            if step.has_hints(hints):
                return "taken", step
        equals = map(self.get, self._unclaimed[group])
        if likely := [step for step in equals if step.has_firm_hints(hints, begin.firm_hints)]:
            return "likely", min(likely, key=lambda step: step.missed_hints(hints))
        # Only two keys that differ show that two calls do.
        namesakes = self._namesakes[begin.parent, begin.name, False]
        if not namesakes and not begin.key:
            namesakes = self._namesakes[begin.parent, begin.name, True]
        return ("doubtful", self.get(min(namesakes))) if namesakes else None

    def was_passed(self, step: StoredStep) -> bool:
        """Says whether an earlier run gave this step up, and went on to steps that this run has not reached."""
        if not step.abandoned_after or step.status == "reopened":
            return False
        return any(number > step.abandoned_after for number in self._unreached[step.parent])

    def claim(self, step: StoredStep, group: Group, hints: list[str]) -> None:
        self._unclaimed[step.group].remove(step.number)
        self._namesakes[step.parent, step.name, step.has_key].discard(step.number)
        self._unreached[step.parent].discard(step.number)
        if group != step.group:
            step.group = group
            step.hints = []
        if not step.has_hints(hints):
            self._guessed[step.group].add(step.number)
        self._claimed_children[step.parent].add(step)

    def add(self, group: Group, hints: list[str]) -> StoredStep:
        step = StoredStep(len(self._steps) + 1, self._position, group, list(hints))
        self._steps.append(step)
        self._claimed_children[step.parent].add(step)
        return step

    def release_children(self, parent: StoredStep) -> None:
        """Lets a step's new try find the steps inside its earlier ones."""
        for step in self._claimed_children.pop(parent.number, ()):
            self._offer(step)

    def is_finished(self, step: StoredStep) -> bool:
        """An error inside an earlier try of the step's parent does not stand."""
        return step.status == "done" or (step.status == "failed" and step.parent_errors == self.errors_of(step.parent))

    def errors_of(self, number: int) -> int:
        return self.get(number).errors if number else 0

    def get(self, number: int) -> StoredStep:
        return self._steps[number - 1]
