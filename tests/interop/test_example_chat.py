"""examples/chat.py against a mock of the chat completions API."""

import json
import shlex
import sys
import threading

import pytest

from support import ROOT
from support.mock_http import mock_http
from support.rest import artifact, state, status_text, texts

DONE = b"data: [DONE]\n\n"


def delta(**fields):
    return f"data: {json.dumps({'choices': [{'delta': fields, 'finish_reason': None}]})}\n\n".encode()


@pytest.fixture
def chat(serve, cleanup):
    def start(answer):
        model = cleanup.enter_context(mock_http(answer))
        env = {"OPENAI_BASE_URL": f"{model.url}/v1/", "OPENAI_API_KEY": "test-key", "OPENAI_MODEL": "tiny"}
        return serve("--exec-json", shlex.join([sys.executable, str(ROOT / "examples/chat.py")]), env=env), model

    return start


def test_the_conversation_goes_on_across_turns_and_a_crash(chat):
    pieces = [b": waiting\n\n", delta(role="assistant", content=None), delta(content="Hi "), delta(content="Ada"), DONE]
    server, model = chat(lambda _: (200, "text/event-stream", pieces))
    first = server.rest.task("I am Ada")
    assert (state(first), status_text(first)) == ("INPUT_REQUIRED", "Hi Ada")

    server.kill()
    server.start()
    second = server.rest.task("Who am I?", taskId=first["id"])
    assert [texts(each) for each in second["artifacts"]] == [["Hi Ada"]] * 2
    request = model.requests[1]
    assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer test-key")
    assert json.loads(request.body) == {
        "model": "tiny",
        "stream": True,
        "messages": [
            {"role": "user", "content": "I am Ada"},
            {"role": "assistant", "content": "Hi Ada"},
            {"role": "user", "content": "Who am I?"},
        ],
    }
    assert state(server.rest.task("/bye", taskId=first["id"])) == "COMPLETED"


def test_a_piece_is_visible_before_the_model_has_finished(chat):
    release = threading.Event()

    def pieces():
        yield delta(content="one")
        release.wait(60)
        yield delta(content=" two") + DONE

    server, _ = chat(lambda _: (200, "text/event-stream", pieces()))
    task_id = server.rest.start("Count")
    partial = server.rest.await_task(task_id, lambda task: task.get("artifacts"), "the first piece arrives")
    release.set()
    assert (state(partial), texts(artifact(partial, f"reply-1-{task_id}"))) == ("WORKING", ["one"])
    assert status_text(server.rest.await_end(task_id)) == "one two"


@pytest.mark.parametrize(
    ("status", "pieces"),
    [(401, [b"{}"]), (200, [delta(content="cut")]), (200, [b'data: {"error": "overloaded"}\n\n', DONE])],
    ids=["refused", "cut short", "error event"],
)
def test_a_failing_endpoint_fails_the_task(chat, status, pieces):
    server, model = chat(lambda _: (status, "text/event-stream", pieces))
    assert state(server.rest.task("Hello")) == "FAILED"
    assert len(model.requests) == 1
