"""Says which call a step is, so that a rerun's call finds it: by a fingerprint, and among equals by hints."""

import asyncio
import hashlib
import threading
from dataclasses import dataclass, field
from typing import Any

from ._callee import Callee
from ._digest import Digester, is_immutable, outline, parts_of, shape_of

# The server takes 32 hints. Two of them are not about a thing.
_MOST_THINGS = 30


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
    """The fingerprint covers what must be the same in every run. The hints cover what may drift."""

    def __init__(self, name: str, callee: Callee, repeats: Repeats, task_id: str) -> None:
        digester = Digester(task_id)
        pieces = []
        self._name = name
        self._repeats = repeats
        self._task_id = task_id
        self._things: list[Any] = [] if _says_nothing(callee.owner) else [callee.owner]
        given = {f"({key})": value for key, value in callee.arguments.items()} | callee.defaults()
        for key in sorted(given):
            passed_over = digester.passed_over
            pieces.append(f"{key}\0".encode(errors="surrogatepass") + digester.digest(given[key]))
            if digester.passed_over > passed_over:
                self._things.append(given[key])
        closure = callee.closure().values()
        for value in closure:
            if is_immutable(value):
                pieces.append(digester.digest(value))
            elif not _says_nothing(value):
                self._things.append(value)
        self._opaque = digester.opaque + [each for each in (callee.owner, *closure) if _is_opaque(each)]
        self.fingerprint = hashlib.sha256(b"".join(pieces)).hexdigest()
        self._fixed_hints = [callee.name, str(self._count_repeat())]
        # An object gives a hint for each attribute, so that a card's number still tells when its balance has changed.
        self._places: list[tuple[int, str | None]] = []
        for index, thing in enumerate(self._things):
            parts = parts_of(thing)
            self._places += [(index, None)] if parts is None else [(index, part) for part in sorted(parts, key=str)]

    def _count_repeat(self) -> int:
        """Calls on the very same objects are told apart by their order.

        Otherwise an object that outlives the run would lead a rerun's first call to the step that saw its last state.
        """
        if not self._things:
            return 0
        counts = self._repeats.counts
        key = (self._name, self.fingerprint, *map(id, self._things))
        count = counts[key][0] + 1 if key in counts else 1
        counts[key] = (count, self._things)
        return count

    def confusable_class(self, branch: object, hints: list[str]) -> type | None:
        """Notes the call. Returns a class whose objects alone tell it from the calls of other branches.

        A rerun would match such calls by their order, and branches may come in any order.
        """
        if not self._opaque:
            return None
        # The hints about an object that the calls share may differ, and yet say nothing of which call is which.
        for things in (hints[len(self._fixed_hints) :], map(id, self._things)):
            key = (self._name, self.fingerprint, hints[0], *things)
            calls = self._repeats.lookalikes.setdefault(key, _Lookalikes(branch, self._opaque))
            others = [own for own, first in zip(self._opaque, calls.objects, strict=False) if own is not first]
            calls.has_other_branches |= branch is not calls.branch
            calls.has_other_objects |= bool(others)
            if calls.has_other_branches and calls.has_other_objects:
                return type((others or self._opaque)[0])
        return None

    def hints(self) -> list[str]:
        """Returns the hints as they are now."""
        if not self._places:
            return self._fixed_hints
        parts = [parts_of(thing) or {} for thing in self._things]
        values = [self._things[index] if part is None else parts[index].get(part) for index, part in self._places]
        if len(values) > _MOST_THINGS:
            values[_MOST_THINGS - 1 :] = [values[_MOST_THINGS - 1 :]]
        return self._fixed_hints + [_hint(value, self._task_id) for value in values]


def _is_opaque(value: Any) -> bool:
    return shape_of(type(value)) == "opaque"


def _says_nothing(value: Any) -> bool:
    return value is None or _is_opaque(value)


def _hint(value: Any, task_id: str) -> str:
    try:
        return outline(value, task_id)[:16].hex()
    except Exception:
        # Another thread may be changing the value. That must not cost a finished call its outcome.
        return "unreadable"
