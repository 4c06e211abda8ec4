"""Says which call a step is, so that a rerun's call finds it: by a fingerprint, and among equals by hints."""

from typing import Any

from ._callee import Callee
from ._digest import Digester, is_immutable, outline, parts_of, shape_of

# The server takes 32 hints. Two of them are not about a thing.
_MOST_THINGS = 30

# This counts the calls that had the same name, fingerprint and objects. It keeps the objects, as it goes by their ids.
Repeats = dict[tuple[Any, ...], tuple[int, list[Any]]]


class Identity:
    """The fingerprint covers what must be the same in every run. The hints cover what may drift."""

    def __init__(self, name: str, callee: Callee, repeats: Repeats, task_id: str) -> None:
        digester = Digester(task_id)
        pieces = []
        self._things: list[Any] = [] if _says_nothing(callee.owner) else [callee.owner]
        given = {f"({key})": value for key, value in callee.arguments.items()} | callee.defaults()
        for key in sorted(given):
            passed_over = digester.passed_over
            pieces.append(digester.digest(key) + digester.digest(given[key]))
            if digester.passed_over > passed_over:
                self._things.append(given[key])
        for value in callee.closure().values():
            if is_immutable(value):
                pieces.append(digester.digest(value))
            elif not _says_nothing(value):
                self._things.append(value)
        self.fingerprint = digester.digest(b"".join(pieces)).hex()
        self._fixed_hints = [callee.name, str(self._count_repeat(name, repeats))]
        # An object gives a hint for each attribute, so that a card's number still tells when its balance has changed.
        self._places: list[tuple[int, str | None]] = []
        for index, thing in enumerate(self._things):
            parts = parts_of(thing)
            self._places += [(index, None)] if parts is None else [(index, part) for part in sorted(parts, key=str)]

    def _count_repeat(self, name: str, repeats: Repeats) -> int:
        """Calls on the very same objects are told apart by their order.

        Otherwise an object that outlives the run would lead a rerun's first call to the step that saw its last state.
        """
        if not self._things:
            return 0
        key = (name, self.fingerprint, *map(id, self._things))
        count = repeats[key][0] + 1 if key in repeats else 1
        repeats[key] = (count, self._things)
        return count

    def hints(self) -> list[str]:
        """Returns the hints as they are now."""
        if not self._places:
            return self._fixed_hints
        parts = [parts_of(thing) or {} for thing in self._things]
        values = [self._things[index] if part is None else parts[index].get(part) for index, part in self._places]
        if len(values) > _MOST_THINGS:
            values[_MOST_THINGS - 1 :] = [values[_MOST_THINGS - 1 :]]
        return self._fixed_hints + [_hint(value) for value in values]


def _says_nothing(value: Any) -> bool:
    return value is None or shape_of(type(value)) == "opaque"


def _hint(value: Any) -> str:
    try:
        return outline(value)[:16].hex()
    except Exception:
        # Another thread may be changing the value. That must not cost a finished call its outcome.
        return "unreadable"
