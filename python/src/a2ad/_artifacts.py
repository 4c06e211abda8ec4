"""The ids of the artifacts that a turn makes. They are part of the stored format."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ._names import message_number, take_name, trying_name
from ._schema import Proto
from ._text import well_formed

# The server refuses an id that is longer, or that holds a control character.
_MAX_ID_BYTES = 256
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_HASH_DIGITS = 16
_WITH_HASH = re.compile(rf"(.*)-[0-9a-f]{{{_HASH_DIGITS}}}")


class ArtifactIds:
    """A rerun makes the same ids, so its artifacts replace those of the attempt before. A wake makes new ones.

    Only a task and its retry share an id, since some clients pass an artifact on as a message with the artifact's id.
    """

    def __init__(self, request: Proto) -> None:
        self._request = request
        self._taken: dict[str, int] = {}
        self._written = set(request.written_artifact_ids)
        # A retry has the artifacts of the task that it goes on from, whose ids end in that task's hash.
        self._inherited = {found[1]: found[0] for found in map(_WITH_HASH.fullmatch, self._written) if found}

    def take(self, name: str) -> str:
        """Returns the id of the next artifact with this name."""
        return self._unique(take_name(self._stem(name), self._taken))

    @contextmanager
    def trying(self, name: str) -> Iterator[str]:
        """Like `take`, but gives the id back if the block raises."""
        with trying_name(self._stem(name), self._taken) as artifact_id:
            yield self._unique(artifact_id)

    def _unique(self, id_in_task: str) -> str:
        # An attempt that ran on release 2 of this package added nothing for the task.
        if (old_id := _fitted(id_in_task)) in self._written:
            return old_id
        if id_in_task in self._inherited:
            return self._inherited[id_in_task]
        return _fitted(f"{id_in_task}-{_hash(self._request.task_id.encode())}")

    def _stem(self, name: str) -> str:
        wake = f".{self._request.wakes}" if self._request.wakes else ""
        return well_formed(f"{name}-{message_number(self._request)}{wake}")


def _fitted(artifact_id: str) -> str:
    """Replaces an id that the server would refuse by its beginning and its hash."""
    encoded = artifact_id.encode()
    if len(encoded) <= _MAX_ID_BYTES and not _CONTROL_CHARACTER.search(artifact_id):
        return artifact_id
    beginning = encoded[: _MAX_ID_BYTES - _HASH_DIGITS - 1].decode(errors="ignore")
    return f"{_CONTROL_CHARACTER.sub('_', beginning)}-{_hash(encoded)}"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_DIGITS]
