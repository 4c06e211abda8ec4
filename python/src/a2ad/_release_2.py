"""The results of steps that release 2 kept in the task's checkpoint, by name and order.

Its checkpoint is `{"steps": {"charge": …, "charge#2": …}, "turn": the message's number, "state": …}`.
`a2ad.testing` hands a turn the results that a test gives in the same form.
"""

import threading
from typing import Any

from ._names import take_name
from ._schema import JsonObject
from ._text import well_formed


class OldResults:
    def __init__(self, saved: JsonObject, message_number: int) -> None:
        self._results: JsonObject = saved["steps"] if saved.get("turn") == message_number else {}
        self._taken: dict[str, int] = {}
        self._lock = threading.Lock()

    def take(self, name: str) -> tuple[bool, Any]:
        """Returns whether the next call of this name has a result, and that result's stored form."""
        if not self._results:
            return False, None
        with self._lock:
            key = take_name(well_formed(name), self._taken)
        return key in self._results, self._results.get(key)


def all_results(saved: JsonObject) -> JsonObject:
    """Returns the stored forms by their keys, whichever message they belong to."""
    return dict(saved["steps"])


def with_results(saved: JsonObject, message_number: int, results: JsonObject) -> JsonObject:
    return saved | {"steps": results, "turn": message_number}


def without_earlier_results(saved: JsonObject, message_number: int) -> JsonObject:
    """Drops the results of an earlier message, which the steps of this one replace as the task's latest."""
    return saved | {"steps": {}} if saved["steps"] and saved.get("turn") != message_number else saved
