"""Numbers the repeats of a name, as `name`, `name#2`, `name#3` and so on."""

import contextlib
from collections.abc import Iterator

from ._schema import Proto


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
