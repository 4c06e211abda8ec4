"""Finds the objects that outlive a turn, such as a module's ledger. What they hold may drift between runs."""

import inspect
from collections import deque
from collections.abc import Iterable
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
        # This keeps the objects, as it goes by their ids.
        self._found: dict[int, Any] = {}

    def has(self, value: Any, callee: Callee) -> bool:
        if not self._found:
            self._add([self._agent])
            self._add_globals(Callee(self._agent, (), {}) if callable(self._agent) else callee)
        self._add_globals(callee)
        return id(value) in self._found

    def _add_globals(self, callee: Callee) -> None:
        if callee.function and id(names := callee.function.__globals__) not in self._found:
            self._found[id(names)] = names
            self._add(list(names.values()))

    def _add(self, roots: Iterable[Any]) -> None:
        queue = deque(roots)
        for _ in range(_MOST_VALUES):
            if not queue:
                return
            value = queue.popleft()
            if id(value) not in self._found:
                self._found[id(value)] = value
                queue += _held_by(value)


def _held_by(value: Any) -> list[Any]:
    """A container's items are left out, since they are the data that calls are about, such as a list's invoices."""
    cls = type(value)
    if issubclass(cls, ModuleType | type):
        module = inspect.getattr_static(value, "__name__", "") if issubclass(cls, ModuleType) else value.__module__
        return [] if is_library(str(module)) else list(vars(value).values())
    shape = shape_of(cls)
    if shape == "function":
        callee = Callee(value, (), {})
        return [callee.owner, *callee.arguments.values(), *callee.defaults().values(), *callee.closure().values()]
    return list(attributes_of(value).values()) if shape in ("plain", "fields") else []
