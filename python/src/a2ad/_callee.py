"""A step's function and its arguments, with partials, bound methods and decorators taken off."""

import contextlib
import dis
import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any


class Callee:
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        while isinstance(function, partial):
            args = (*function.args, *args)
            kwargs = function.keywords | kwargs
            function = function.func
        self.cls = function if isinstance(function, type) else None
        # This is the object whose method is called.
        self.owner: Any = None
        target: Any = function
        if isinstance(function, MethodType | BuiltinMethodType):
            self.owner = None if isinstance(function.__self__, ModuleType) else function.__self__
            target = getattr(function, "__func__", function)
        elif self.cls:
            target = inspect.getattr_static(self.cls, "__init__")
        elif not isinstance(function, FunctionType) and "__wrapped__" not in getattr(function, "__dict__", ()):
            self.owner = function
            target = type(function).__call__
        self.is_decorated = hasattr(target, "__wrapped__")
        if self.is_decorated:
            target = inspect.unwrap(target)
        self.name = str(getattr(self.cls or target, "__qualname__", ""))
        # This is None if the function is not written in Python.
        self.function = target if isinstance(target, FunctionType) else None
        self.parameters = self._positional_parameters()
        # An argument that has a position is under that, however it was passed. Any other is under its name.
        self.arguments: dict[int | str, Any] = dict(enumerate(args))
        for name, value in kwargs.items():
            position = self.parameters.index(name) if name in self.parameters else -1
            self.arguments[position if position >= len(args) else name] = value

    def _positional_parameters(self) -> tuple[str, ...]:
        if not self.function:
            return ()
        code = self.function.__code__
        return code.co_varnames[self.owner is not None or self.cls is not None : code.co_argcount]

    def defaults(self) -> dict[str, Any]:
        """Returns the defaults of a lambda or a nested function, which is how a loop hands it a value."""
        function = self.function
        if not function or not (function.__defaults__ or function.__kwdefaults__):
            return {}
        if not function.__code__.co_flags & inspect.CO_NESTED and function.__name__ != "<lambda>":
            return {}
        last_first = zip(reversed(self.parameters), reversed(function.__defaults__ or ()), strict=False)
        return dict(last_first) | (function.__kwdefaults__ or {})

    def closure(self) -> dict[str, Any]:
        """Returns the variables that the function reads from the functions around it, and never assigns."""
        if not self.function or not self.function.__closure__:
            return {}
        code = self.function.__code__
        assigned = _assigned_by(code)
        variables = {}
        for name, cell in zip(code.co_freevars, self.function.__closure__, strict=True):
            # A variable that has no value yet raises.
            with contextlib.suppress(ValueError):
                if name not in assigned:
                    variables[name] = cell.cell_contents
        return variables


@lru_cache(maxsize=4096)
def _assigned_by(code: CodeType) -> frozenset[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_DEREF", "DELETE_DEREF")}
    inner = (_assigned_by(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(names.union(*inner).intersection(code.co_freevars))
