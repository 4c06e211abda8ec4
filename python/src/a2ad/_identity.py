"""Says which call a step is, so that a rerun's call finds it: by a fingerprint, and among equals by hints."""

import asyncio
import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ._callee import Callee
from ._digest import Digester, is_immutable, outline, parts_of, shape_of
from ._lifetimes import LongLived

# The server takes 32 hints. Three of them are not about a thing.
_MOST_PARTS = 29
# A dict up to this size gives a hint for each of its keys.
_MOST_KEYS = 24
# This part stands for the names of a thing's parts, or for all of a thing that has none.
_WHOLE = "(whole)"


@dataclass
class Surroundings:
    """What all the calls of one turn share."""

    task_ids: Sequence[str]
    long_lived: LongLived
    # By each thing's id, this keeps the thing and the earlier hints of the parts that steps have changed or added.
    changed: dict[int, tuple[Any, dict[str, str | None]]] = field(default_factory=dict)


@dataclass
class _Lookalikes:
    """Calls that only a library's objects could tell apart. It keeps the first one's branch and objects."""

    branch: object
    objects: list[Any]
    has_other_branches: bool = False
    has_other_objects: bool = False


@dataclass
class Repeats:
    """The calls so far of one turn, or inside one try."""

    # This counts those with the same name, fingerprint and objects. It keeps the objects, as it goes by their ids.
    counts: dict[tuple[Any, ...], tuple[int, list[Any]]] = field(default_factory=dict)
    lookalikes: dict[tuple[Any, ...], _Lookalikes] = field(default_factory=dict)


def current_branch() -> object:
    """Returns the asyncio task or else the thread. The calls of one branch have the same order in every run."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return threading.current_thread()


class Identity:
    """The fingerprint covers what must be the same in every run. The hints cover what a call may change.

    A firm hint must be the same too, unless a step has changed it. A soft one only chooses among equal calls.
    """

    def __init__(self, name: str, callee: Callee, repeats: Repeats, around: Surroundings, path: str = "") -> None:
        """`path` names the branch that makes the call."""
        digester = Digester(around.task_ids)
        pieces = []
        self._name = name
        self._callee = callee
        self._repeats = repeats
        self._around = around
        self._path = path
        self._things: list[Any] = []
        given = {f"({key})": value for key, value in callee.arguments.items()} | callee.defaults()
        for key in sorted(given):
            passed_over = digester.passed_over
            pieces.append(f"{key}\0".encode(errors="surrogatepass") + digester.digest(given[key]))
            if digester.passed_over > passed_over:
                self._things.append(given[key])
        # The things that were passed come before those of the closure and the method's object.
        self._passed = len(self._things)
        held = [*([] if callee.owner is None else [callee.owner]), *callee.closure().values()]
        for value in held:
            if is_immutable(value):
                pieces.append(digester.digest(value))
            elif not _is_opaque(value):
                self._things.append(value)
                # What a long-lived object holds may drift, so its name says which one it is.
                if held_as := around.long_lived.name_of(value, callee):
                    pieces.append(digester.digest(held_as))
        self._opaque = digester.opaque + [each for each in held if _is_opaque(each)]
        self.fingerprint = hashlib.sha256(b"".join(pieces)).hexdigest()
        self._repeat_key = (name, self.fingerprint, *map(id, self._things))
        self._fixed_hints = [callee.name, str(self._count_repeat(1))]

        parts = [_parts(thing) for thing in self._things]
        self._before = [self._hints_of(each) for each in parts]
        expected = [self._as_in_rerun(*pair) for pair in zip(self._things, self._before, strict=True)]
        places = [(index, part) for index, hints in enumerate(expected) for part in sorted(hints)]
        firm = [(index, part) for index, part in places if self._is_firm(index, parts[index].get(part))]
        soft = sorted(set(places) - set(firm))
        self._places = firm if len(firm) >= _MOST_PARTS else firm + soft
        self.firm_hints = ((1 << min(len(firm), _MOST_PARTS)) - 1) << len(self._fixed_hints)
        self.hints = self._listed(expected)

    def _is_firm(self, index: int, part: Any) -> bool:
        thing = self._things[index]
        if index < self._passed and shape_of(type(thing)) != "function":
            return True
        has = self._around.long_lived.has
        if index >= self._passed and has(thing, self._callee):
            return False
        return isinstance(thing, dict) or is_immutable(part) or not has(part, self._callee)

    def _as_in_rerun(self, thing: Any, hints: dict[str, str]) -> dict[str, str]:
        """A stored step changes nothing, so a rerun sees a thing as it was before the earlier steps."""
        _, earlier = self._around.changed.get(id(thing), (thing, {}))
        return {part: hint for part, hint in (hints | earlier).items() if hint is not None}

    def _count_repeat(self, change: int) -> int:
        """Calls on the very same objects are told apart by their order.

        Otherwise an object that outlives the run would lead a rerun's first call to the step that saw its last state.
        """
        if not self._things:
            return 0
        count, _ = self._repeats.counts.get(self._repeat_key, (0, None))
        self._repeats.counts[self._repeat_key] = (count + change, self._things)
        return count + change

    def withdraw(self) -> None:
        """Lets the next equal call take the place of this one, which the agent has given up."""
        if str(self._count_repeat(0)) == self._fixed_hints[1]:
            self._count_repeat(-1)

    def confusable_class(self, branch: object) -> type | None:
        """Notes the call. Returns a class whose objects alone tell it from the calls of other branches.

        A rerun would match such calls by their order, and branches may come in any order.
        """
        if not self._opaque:
            return None
        # The hints about an object that the calls share may differ, and yet say nothing of which call is which.
        for things in (self.hints[len(self._fixed_hints) : -1], map(id, self._things)):
            key = (self._name, self.fingerprint, self._callee.name, *things)
            calls = self._repeats.lookalikes.setdefault(key, _Lookalikes(branch, self._opaque))
            others = [own for own, first in zip(self._opaque, calls.objects, strict=False) if own is not first]
            calls.has_other_branches |= branch is not calls.branch
            calls.has_other_objects |= bool(others)
            if calls.has_other_branches and calls.has_other_objects:
                return type((others or self._opaque)[0])
        return None

    def hints_after_try(self) -> list[str]:
        """Returns the hints as they are now, and notes what has changed."""
        now = [self._hints_of(_parts(thing)) for thing in self._things]
        for thing, before, after in zip(self._things, self._before, now, strict=True):
            for part in before | after:
                if before.get(part) != after.get(part):
                    _, earlier = self._around.changed.setdefault(id(thing), (thing, {}))
                    earlier.setdefault(part, before.get(part))
        return self._listed(now)

    def _listed(self, hints: list[dict[str, str]]) -> list[str]:
        listed = [hints[index].get(part, "gone") for index, part in self._places]
        if len(listed) > _MOST_PARTS:
            listed[_MOST_PARTS - 1 :] = [hashlib.sha256(" ".join(listed[_MOST_PARTS - 1 :]).encode()).hexdigest()]
        return [*self._fixed_hints, *listed, self._path]

    def _hints_of(self, parts: dict[str, Any]) -> dict[str, str]:
        return {part: _hint(value, self._around.task_ids) for part, value in parts.items()}


def _parts(thing: Any) -> dict[str, Any]:
    """A thing gives a hint for each part, so that a card's number still tells when its balance has changed."""
    parts = parts_of(thing)
    if type(thing) is dict and len(thing) <= _MOST_KEYS:
        parts = dict(thing)
    if parts is None or not all(isinstance(name, str) for name in parts):
        return {_WHOLE: thing}
    return parts | {_WHOLE: tuple(sorted(parts))}


def _is_opaque(value: Any) -> bool:
    return shape_of(type(value)) == "opaque"


def _hint(value: Any, task_ids: Sequence[str]) -> str:
    try:
        return outline(value, task_ids)[:16].hex()
    except Exception:
        # Another thread may be changing the value. That must not cost a finished call its outcome.
        return "unreadable"
