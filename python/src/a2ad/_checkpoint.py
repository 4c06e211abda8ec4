"""The task's checkpoint, which holds `turn.state`."""

import json
from collections.abc import Iterable

from . import _release_2
from ._names import take_name
from ._private_json import decode, encode, to_text
from ._result_classes import ImportedClasses
from ._schema import JsonObject


class Checkpoint:
    """Reads as empty if another kind of agent saved it. The key `steps` marks it as this package's."""

    def __init__(self, text: str) -> None:
        saved = json.loads(text or "null")
        is_ours = isinstance(saved, dict) and isinstance(saved.get("steps"), dict)
        self.saved: JsonObject = saved if is_ours else {"steps": {}}

    def state(self) -> JsonObject:
        """Returns a copy of the state with which the turn began."""
        return dict(decode(self.saved.get("state", {})))

    def updated(self, state: JsonObject | None, message_with_steps: int | None) -> str:
        """Returns the JSON to save at the end of the turn, or an empty string if nothing has changed."""
        saved = self.saved
        if message_with_steps is not None:
            saved = _release_2.without_earlier_results(saved, message_with_steps)
        if state is not None and to_text(stored := encode(state, "turn.state")) != to_text(saved.get("state", {})):
            saved = saved | {"state": stored}
        return "" if saved is self.saved else to_text(saved)

    def results(self, outputs: Iterable[tuple[str, str]]) -> JsonObject:
        """Returns its own results and then these names' JSON, under the keys `name`, `name#2` and so on."""
        stored = _release_2.all_results(self.saved)
        taken = dict.fromkeys(stored, 1)
        for name, output in outputs:
            stored[take_name(name, taken)] = json.loads(output)
        return {key: decode(result, ImportedClasses()) for key, result in stored.items()}
