"""The results of a turn's steps, which are kept in the task's checkpoint."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from ._attempt import Attempt
from ._checkpoint import Checkpoint
from ._private_json import decode, encode
from ._schema import Proto
from ._text import well_formed


def message_number(request: Proto) -> int:
    """Tells a task's messages apart, and is 1 for the first. Their ids cannot, since a client may repeat one."""
    return int(request.message_position) + 1


def take_name(name: str, taken: dict[str, int]) -> str:
    """Adds the first free one of `name`, `name#2`, `name#3` and so on to `taken`, and returns it.

    `taken` maps each name to the number up to which its repeats are taken, so that the search goes on from there.
    """
    candidate, count = name, taken.get(name, 1)
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    taken[candidate] = 1
    taken[name] = count
    return candidate


@contextlib.contextmanager
def trying_name(name: str, taken: dict[str, int]) -> Iterator[str]:
    """Like `take_name`, but gives the name back if the block raises, so that a retry gets the same one."""
    candidate = take_name(name, taken)
    count = taken[name]
    try:
        yield candidate
    except BaseException:
        del taken[candidate]
        if name in taken:
            taken[name] = min(taken[name], count - 1)
        raise


def encode_result(key: str, result: Any) -> Any:
    """Returns a result's stored form.

    A subclass, such as a client library's kind of dict, is no reason to fail a step whose call was already made. The
    first run gets the plain value too, so it takes the same path as a rerun.
    """
    return encode(result, f"the result of step {key!r}", takes_subclasses=True)


class Steps:
    def __init__(self, attempt: Attempt, checkpoint: Checkpoint, turn_number: int) -> None:
        self._attempt = attempt
        self._turn_number = turn_number
        self._checkpoint = checkpoint
        self._results = checkpoint.stored_steps(turn_number)
        self._taken: dict[str, int] = {}

    def begin(self, name: str, function: object) -> contextlib.AbstractContextManager[str]:
        """Yields a step's key. A step that raises gives its key back, so that a retry is the same step."""
        if not isinstance(name, str):
            raise TypeError('a step needs a name before its function, as in turn.step("charge", charge)')
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise TypeError(
                f"step {name!r} needs a function, not the result of a call: "
                'write turn.step("charge", charge, card) instead of turn.step("charge", charge(card))'
            )
        self._attempt.check_running()
        return trying_name(well_formed(name), self._taken)

    def is_done(self, key: str) -> bool:
        return key in self._results

    def result(self, key: str) -> Any:
        return decode(self._results[key])

    async def save(self, key: str, result: Any) -> None:
        self._results[key] = encode_result(key, result)
        try:
            await self._attempt.save_checkpoint(self._checkpoint.set_steps(self._turn_number, self._results))
        except ValueError:
            del self._results[key]
            raise
