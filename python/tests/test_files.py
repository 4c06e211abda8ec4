"""Files that are sent in chunks."""

import asyncio
import base64
import contextlib
import hashlib
import io
import itertools
import random
import sqlite3
import threading

import pytest
from a2ad._artifacts import ArtifactIds
from a2ad._schema import TurnRequest
from a2ad.testing import send

from support import command, said, state, wait_for

MIB = 1 << 20
# This is more than one event may hold in `a2ad.testing`.
CONTENT = random.Random(1).randbytes(5 * MIB)
INCOMPLETE = [{"text": "This file is incomplete, so its content was removed."}]


def content_of(task):
    (artifact,) = task["artifacts"]
    (part,) = artifact["parts"]
    return base64.b64decode(part["raw"])


def parts_of(task):
    return [artifact["parts"] for artifact in task["artifacts"]]


def pieces(content):
    """Yields pieces that are empty, small and larger than a chunk, all in one buffer."""
    buffer = bytearray()
    for start, end in itertools.pairwise([0, 0, 1, 1000, 3 * MIB, None]):
        buffer[:] = content[start:end]
        yield buffer


async def async_pieces(content):
    for piece in pieces(content):
        yield piece


@pytest.mark.parametrize("size", [0, 3, len(CONTENT)])
@pytest.mark.parametrize("source", [bytes, memoryview, io.BytesIO, pieces, async_pieces, "path"])
def test_every_kind_of_content_reads_back_as_one_part(source, size, tmp_path):
    content, path = CONTENT[:size], tmp_path / "a"
    path.write_bytes(content)

    def plain(turn):
        return turn.add_file("a.bin", path if source == "path" else source(content))

    async def coroutine(turn):
        await plain(turn)

    for agent in (plain, coroutine):
        assert content_of(send(agent, "hi").task) == content


def test_files_that_are_written_together_stay_apart():
    async def agent(turn):
        await asyncio.gather(turn.add_file("", CONTENT), turn.add_file("", io.BytesIO(CONTENT[1:])))

    first, second = send(agent, "hi").task["artifacts"]
    assert [content_of({"artifacts": [each]}) for each in (first, second)] == [CONTENT, CONTENT[1:]]


def test_a_plain_function_reads_on_its_own_thread():
    def agent(turn):
        database = sqlite3.connect(":memory:")
        turn.add_file("rows", (row[0] for row in database.execute("select x'61' union select x'62'")))
        database.close()

    assert content_of(send(agent, "hi").task) == b"ab"


def test_a_slow_read_leaves_the_loop_free_and_ends_once_its_call_is_canceled():
    reading, released, threads = threading.Event(), threading.Event(), []

    def slow():
        threads.append(threading.current_thread())
        yield CONTENT[: 2 * MIB + 1]
        reading.set()
        assert released.wait(20)
        yield CONTENT

    async def agent(turn):
        adding = asyncio.create_task(turn.add_file("a.bin", slow()))
        assert await asyncio.to_thread(reading.wait, 20)
        adding.cancel()
        await asyncio.wait([adding])
        released.set()
        await asyncio.to_thread(threads[0].join, 20)

    assert parts_of(send(agent, "hi").task) == [INCOMPLETE]


def breaking():
    yield CONTENT
    raise ConnectionError


async def async_breaking():
    for piece in breaking():
        yield piece


@pytest.mark.parametrize("source", [breaking, async_breaking])
def test_a_file_whose_source_raises_is_replaced_by_a_note(source):
    def plain(turn):
        with pytest.raises(ConnectionError):
            turn.add_file("a.csv", source())

    async def coroutine(turn):
        with pytest.raises(ConnectionError):
            await turn.add_file("a.csv", source())

    for agent in (plain, coroutine):
        assert parts_of(send(agent, "hi").task) == [INCOMPLETE]


def test_a_second_try_at_a_file_replaces_the_note():
    def agent(turn):
        for source in (breaking(), b"whole"):
            with contextlib.suppress(ConnectionError):
                turn.add_file("a.csv", source)

    assert content_of(send(agent, "hi").task) == b"whole"


def test_a_file_that_is_under_way_when_the_turn_ends_is_replaced_by_a_note():
    tasks = []

    async def agent(turn):
        begun = asyncio.Event()

        async def endless():
            yield CONTENT
            begun.set()
            await asyncio.Event().wait()

        tasks.append(asyncio.create_task(turn.add_file("a.csv", endless())))
        await begun.wait()

    assert parts_of(send(agent, "hi").task) == [INCOMPLETE]


def test_the_server_keeps_no_byte_of_a_file_whose_source_raised(server):
    task = server.send("break_upload")
    assert (state(task), parts_of(task)) == ("COMPLETED", [INCOMPLETE])
    with server.open(f"/tasks/{task['id']}/artifacts/{task['artifacts'][0]['artifactId']}") as response:
        assert response.status == 400
        assert "the file is incomplete" in response.read().decode()


class AsyncFile:
    """A file at its end, with the methods of those that libraries such as aiofiles open."""

    def __aiter__(self):
        return self

    async def __anext__(self):
        raise StopAsyncIteration

    async def tell(self):
        return 6


def test_a_file_whose_position_is_at_its_end_is_refused():
    written = io.BytesIO()
    written.write(b"header")
    for content in (written, AsyncFile()):
        with pytest.raises(ValueError, match=r"position is at its end, at byte 6: call seek\(0\)"):
            send(lambda turn, content=content: turn.add_file("a", content), "hi")
    written.seek(4)
    assert content_of(send(lambda turn: turn.add_file("a", written), "hi").task) == b"er"


@pytest.mark.parametrize(
    ("name", "media_type"),
    [
        ("sales.csv", "text/csv"),
        ("sales.csv.gz", "application/gzip"),
        ("SALES.CSV.GZ", "application/gzip"),
        ("sales.tgz", "application/gzip"),
        ("sales.json.bz2", "application/x-bzip2"),
        ("sales.csv.xz", "application/x-xz"),
        ("sales.csv.br", "application/octet-stream"),
        ("data:a,b#1?.pdf", "application/pdf"),
    ],
)
def test_the_media_type_is_that_of_the_bytes_as_they_are(name, media_type):
    ((part,),) = parts_of(send(lambda turn: turn.add_file(name, b"x"), "hi").task)
    assert part["mediaType"] == media_type


@pytest.mark.parametrize("content", [None, "text", ["text"], io.StringIO(), [1]])
def test_content_that_is_not_bytes_is_refused(content):
    with pytest.raises(TypeError, match="add_file"):
        send(lambda turn: turn.add_file("a", content), "hi")


@pytest.mark.parametrize("content", ["big.bin", ""])
def test_a_str_is_taken_for_neither_a_path_nor_content(content):
    async def agent(turn):
        await turn.add_file("b.bin", content)

    for each in (agent, lambda turn: turn.add_file("b.bin", content)):
        with pytest.raises(TypeError, match=r"got a str: use Path\(\.\.\.\) or \.encode\(\)"):
            send(each, "hi")


def test_an_error_in_reading_reaches_the_agent(tmp_path):
    async def agent(turn):
        await turn.add_file("a", tmp_path / "missing")

    with pytest.raises(FileNotFoundError):
        send(agent, "hi")


def test_chunks_fit_a_low_size_limit_and_the_server_joins_them(serve, tmp_path):
    (tmp_path / "a.png").write_bytes(CONTENT[: 96 << 10])
    server = serve("--worker", command(), "--max-request-size", "64KiB")
    updates = [event["artifactUpdate"] for event in server.stream("upload a.png") if "artifactUpdate" in event]
    flags = [(update.get("append"), update.get("lastChunk")) for update in updates]
    assert flags == [(None, None), (True, None), (True, None), (True, True)]
    parts = [part for update in updates for part in update["artifact"]["parts"]]
    assert {(part["filename"], part["mediaType"]) for part in parts} == {("a.png", "image/png")}
    assert content_of(server.task(updates[0]["taskId"])) == CONTENT[: 96 << 10]


def test_a_large_file_is_never_held_whole_and_can_be_downloaded(server, tmp_path):
    written = hashlib.sha256()
    with (tmp_path / "big").open("wb") as file:
        for _ in range(20):
            file.write(CONTENT)
            written.update(CONTENT)
    task_id = server.start("upload big")
    task = wait_for(
        lambda: state(task := server.call("/tasks")["tasks"][0]) not in ("SUBMITTED", "WORKING") and task, 60
    )
    assert state(task) == "COMPLETED"
    grown_kib = int(said(task))
    assert grown_kib < 50 << 10
    artifact_id = ArtifactIds(TurnRequest(task_id=task_id)).take("big")
    with server.open(f"/tasks/{task_id}/artifacts/{artifact_id}") as response:
        assert hashlib.file_digest(response, "sha256").digest() == written.digest()
