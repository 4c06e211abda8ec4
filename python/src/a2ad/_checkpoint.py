"""The task's checkpoint, which holds the results of steps and `turn.state`."""

import json

from ._private_json import decode, encode, to_text
from ._schema import JsonObject


class Checkpoint:
    """Reads as empty if another kind of agent saved it."""

    def __init__(self, text: str) -> None:
        saved = json.loads(text or "null")
        is_ours = isinstance(saved, dict) and isinstance(saved.get("steps"), dict)
        self._saved: JsonObject = saved if is_ours else {"steps": {}}

    def steps(self) -> JsonObject:
        """Returns the results of the latest steps."""
        return {key: decode(result) for key, result in self._saved["steps"].items()}

    def stored_steps(self, turn_number: int) -> JsonObject:
        """Returns the stored forms of the steps' results, unless they belong to another of the client's messages."""
        return dict(self._saved["steps"]) if turn_number == self._saved.get("turn") else {}

    def state(self) -> JsonObject:
        """Returns a copy of the state with which the turn began."""
        return dict(decode(self._saved.get("state", {})))

    def set_steps(self, turn_number: int, stored_results: JsonObject) -> str:
        """Returns the JSON to save after a step.

        It keeps the state with which the turn began, since a rerun makes the turn's changes to it again.
        """
        self._saved.update(turn=turn_number, steps=stored_results)
        return to_text(self._saved)

    def with_state(self, state: JsonObject) -> str:
        """Returns the JSON to save at the end of the turn, or an empty string if the state has not changed."""
        stored = encode(state, "turn.state")
        if to_text(stored) == to_text(self._saved.get("state", {})):
            return ""
        return to_text(self._saved | {"state": stored})
