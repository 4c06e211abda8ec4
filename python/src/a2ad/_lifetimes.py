"""Finds the objects that outlive a turn, such as a module's ledger. What they hold may drift between runs."""

import inspect
from collections import deque
from types import ModuleType
from typing import Any

from ._callee import Callee
from ._digest import is_library, shape_of
from ._records import attributes_of

_MOST_VALUES = 10_000


class LongLived:
    """It serves one turn, and looks at the agent and at each module once."""

    def __init__(self, agent: object) -> None:
        self._agent = agent
        # By each object's id, this keeps the object and the names by which it was first reached.
        self._found: dict[int, tuple[Any, str]] = {}

    def has(self, value: Any, callee: Callee) -> bool:
        return self.name_of(value, callee) is not None

    def name_of(self, value: Any, callee: Callee) -> str | None:
        """Returns where a long-lived object is held, such as `shop.ledger`. That stays the same as it drifts."""
        if not self._found:
            self._add({"(agent)": self._agent})
            self._add_globals(Callee(self._agent, (), {}) if callable(self._agent) else callee)
        self._add_globals(callee)
        found = self._found.get(id(value))
        return found[1] if found else None

    def _add_globals(self, callee: Callee) -> None:
        if callee.function and id(names := callee.function.__globals__) not in self._found:
            self._found[id(names)] = (names, "(globals)")
            self._add(dict(names))

    def _add(self, roots: dict[str, Any]) -> None:
        queue = deque(roots.items())
        for _ in range(_MOST_VALUES):
            if not queue:
                return
            name, value = queue.popleft()
            if id(value) not in self._found:
                self._found[id(value)] = (value, name)
                queue += [(f"{name}.{inner}", held) for inner, held in _held_by(value).items()]


def _held_by(value: Any) -> dict[str, Any]:
    """A container's items are left out, since they are the data that calls are about, such as a list's invoices."""
    cls = type(value)
    if issubclass(cls, ModuleType | type):
        module = inspect.getattr_static(value, "__name__", "") if issubclass(cls, ModuleType) else value.__module__
        return {} if is_library(str(module)) else dict(vars(value))
    shape = shape_of(cls)
    if shape == "function":
        callee = Callee(value, (), {})
        arguments = {f"({key})": held for key, held in callee.arguments.items()}
        return {"(self)": callee.owner} | arguments | callee.defaults() | callee.closure()
    return dict(attributes_of(value)) if shape in ("plain", "fields") else {}
