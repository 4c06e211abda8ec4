"""Reads the files in parts, and sends a file in chunks, so that neither the worker nor the server holds it whole."""

import asyncio
import contextlib
import inspect
import mimetypes
import os
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

from . import _schema as schema
from ._attempt import Attempt
from ._schema import JsonObject, Proto
from ._threads import on_thread

Content: TypeAlias = bytes | bytearray | memoryview | os.PathLike[str] | Iterable[bytes] | AsyncIterable[bytes]
_BlockOn: TypeAlias = Callable[[Coroutine[Any, Any, None]], None]

_CHUNK_BYTES = 1 << 20
_IN_MEMORY = (bytes, bytearray, memoryview)
_UNKNOWN_TYPE = "application/octet-stream"
_COMPRESSED_TYPES = {"gzip": "application/gzip", "bzip2": "application/x-bzip2", "xz": "application/x-xz"}
# The server knows this text, and refuses the download of an artifact that holds just it.
_INCOMPLETE = "This file is incomplete, so its content was removed."


@dataclass(frozen=True, kw_only=True)
class File:
    """A file in a message or an artifact. It has either `content` or a `url`, which is not fetched for you."""

    name: str
    media_type: str
    content: bytes | None
    url: str | None


def files_of(parts: Proto) -> list[File]:
    return [
        File(
            name=part.filename,
            media_type=part.media_type,
            content=part.raw if part.HasField("raw") else None,
            url=part.url or None,
        )
        for part in parts
        if part.WhichOneof("content") in ("raw", "url")
    ]


def file_part(name: str, content: object, url: str | None, media_type: str | None) -> JsonObject:
    """Returns the part without its bytes."""
    if isinstance(content, str):
        raise TypeError("add_file got a str: use Path(...) or .encode()")
    if (content is None) == (url is None):
        raise TypeError("add_file takes either a url or content: bytes, a Path, a binary file or an iterable of bytes")
    # The server only joins the chunks of a file that has a name.
    return {"filename": name if url else name or "file", "media_type": media_type or _guess_type(name), "url": url}


def _guess_type(name: str) -> str:
    # Given the whole name, `mimetypes` would read it as a URL, and take one such as `data:a,b.pdf` for plain text.
    media_type, compression = mimetypes.guess_type("file" + os.path.splitext(name)[1].lower())
    if compression:
        return _COMPRESSED_TYPES.get(compression, _UNKNOWN_TYPE)
    return media_type or _UNKNOWN_TYPE


def may_block(content: Content | None) -> bool:
    return content is not None and not isinstance(content, (*_IN_MEMORY, AsyncIterable))


class Upload:
    """Fills an artifact's one part. A chunk is sent once more bytes follow it, so that the last can say it is last."""

    def __init__(self, attempt: Attempt, artifact: JsonObject) -> None:
        self._attempt = attempt
        self._artifact = artifact
        # The other half leaves room for the names and ids around the bytes.
        self._size = min(_CHUNK_BYTES, attempt.size_limit // 2)
        self._chunk = bytearray()
        self._begun = False
        self._whole = False
        self._abandoned = False

    async def send(self, content: Content) -> None:
        try:
            if may_block(content):
                await self._send_from_thread(content)
            else:
                await self._send_from_loop(content)
        finally:
            self.abandon()

    def send_blocking(self, content: Content | None, block_on: _BlockOn) -> None:
        """Reads on the calling thread, and has `block_on` run each sending on the event loop."""

        async def abandon() -> None:
            self.abandon()

        try:
            self._read_and_send(content, block_on)
        except BaseException:
            if not self._attempt.over:
                block_on(abandon())
            raise

    def abandon(self) -> None:
        """Sends no more. Unless the file is whole, a note replaces its chunks, so that nobody takes them for it."""
        if self._begun and not self._whole and not self._abandoned:
            note = self._artifact | {"parts": [{"text": _INCOMPLETE}]}
            event = schema.StreamResponse(artifact_update={"artifact": note, "last_chunk": True})
            self._attempt.emit(event.SerializeToString())
        self._abandoned = True

    async def _send_from_loop(self, content: Content) -> None:
        if isinstance(content, AsyncIterable):
            async for piece in content:
                for _ in self._fill(piece):
                    await self._flush()
            if self._is_empty:
                with contextlib.suppress(AttributeError, OSError):
                    position = cast(Any, content).tell()
                    _check_position(await position if inspect.isawaitable(position) else position)
        else:
            for _ in self._fill(content):
                await self._flush()
        await self._flush(last=True)

    async def _send_from_thread(self, content: Content) -> None:
        """One thread does all the reading, since a generator may open something that is tied to its thread."""
        submit = partial(asyncio.run_coroutine_threadsafe, loop=asyncio.get_running_loop())
        await on_thread(lambda: self._read_and_send(content, lambda work: submit(work).result()))

    def _read_and_send(self, content: Any, block_on: _BlockOn) -> None:
        if isinstance(content, os.PathLike):
            with open(content, "rb") as file:
                return self._read_and_send(file, block_on)
        # Iterating over a file would yield lines, which can be of any length.
        for piece in iter(lambda: content.read(self._size), b"") if hasattr(content, "read") else content:
            for _ in self._fill(piece):
                block_on(self._flush())
        if self._is_empty:
            # Only a file has a position, and a pipe cannot tell its own.
            with contextlib.suppress(AttributeError, OSError):
                _check_position(content.tell())
        block_on(self._flush(last=True))

    @property
    def _is_empty(self) -> bool:
        return not self._begun and not self._chunk

    def _fill(self, piece: object) -> Iterator[None]:
        """Copies a piece into the chunk, and yields whenever the chunk must be flushed to make room."""
        self._check_running()
        if not isinstance(piece, _IN_MEMORY):
            raise TypeError(f"add_file needs bytes, not {type(piece).__name__}: encode text, and open files with 'rb'")
        rest = memoryview(piece).cast("B")
        while len(rest) > (room := self._size - len(self._chunk)):
            self._chunk += rest[:room]
            rest = rest[room:]
            yield
        self._chunk += rest

    async def _flush(self, *, last: bool = False) -> None:
        self._check_running()
        if not self._begun and not last:
            # Only appended bytes tell the server that a file has more to come, in case this turn is cut short.
            self._emit(b"", last=False)
        self._emit(bytes(self._chunk), last=last)
        self._chunk.clear()
        await self._attempt.pace()

    def _emit(self, content: bytes, *, last: bool) -> None:
        update = {"artifact": self._artifact, "append": self._begun, "last_chunk": last}
        event = schema.StreamResponse(artifact_update=update)
        event.artifact_update.artifact.parts[0].raw = content
        self._attempt.emit(event.SerializeToString())
        self._begun = True
        self._whole = last

    def _check_running(self) -> None:
        # A thread cannot be canceled, so this ends one that reads for a call that was.
        if self._abandoned:
            raise asyncio.CancelledError
        self._attempt.check_running()


def _check_position(position: int) -> None:
    """Checks a file that gave no bytes. If it is not at its start, it was most likely just written or read."""
    if position:
        raise ValueError(f"add_file got a file whose position is at its end, at byte {position}: call seek(0) first")
