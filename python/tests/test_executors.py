"""Executors of both lines of the official SDK."""

import json
import os
import subprocess
import sys
import time
import uuid

import pytest

from support import AGENTS, command, output, said, state, text, wait_for


@pytest.fixture(params=["1.x", "0.3"])
def line(request):
    return request.param


@pytest.fixture
def python(line):
    return sys.executable if line == "1.x" else os.environ["A2AD_TEST_PYTHON_SDK_0_3"]


@pytest.fixture
def server(python, serve):
    return serve("--worker", command("executor.py", python))


def converse(server, texts):
    """Sends the texts to one task over JSON-RPC, and reports as agents/sdk_server.py does."""
    ids = {}
    error = None
    for words in texts:
        message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": words}], **ids}
        answer = server.call("/", {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}})
        if "error" in answer:
            error = [answer["error"]["code"], answer["error"]["message"]]
        else:
            ids = {"taskId": answer["result"]["task"]["id"]}
    if not ids:
        return {"error": error}
    task = server.task(ids["taskId"])
    artifacts = [[artifact.get("name", ""), text(artifact)] for artifact in task.get("artifacts", [])]
    return {"error": error, "state": state(task), "artifacts": artifacts}


def ended(state, *texts, error=None):
    return {"error": error, "state": state, "artifacts": [["", each] for each in texts]}


def test_an_executor_gets_the_results_that_it_gets_on_the_sdks_own_server(server, line, python):
    is_new = line == "1.x"
    seen = [True, "Which?", "ask"] if is_new else [True, "", "ask", "Which?", "resume"]
    invalid = [-32602, "city is required"]
    expected = {
        ("ask", "resume"): ended("COMPLETED", "draft", json.dumps(seen)),
        ("ask", "leave it"): ended("INPUT_REQUIRED", "draft"),
        ("empty status",): ended("INPUT_REQUIRED"),
        ("empty chunks",): ended("COMPLETED") | {"artifacts": [["story", "once"], ["blank", ""]]},
        ("refuse",): {"error": invalid},
        ("refuse late",): {"error": [-32004, "not on Sundays"]},
        ("ask", "refuse"): ended("FAILED" if is_new else "INPUT_REQUIRED", "draft", error=invalid),
        ("ask and draft",): ended("INPUT_REQUIRED", "draft"),
        ("complete and add",): ended("COMPLETED"),
        ("later complete",): ended("COMPLETED", "late"),
    }
    assert {texts: converse(server, texts) for texts in expected} == expected
    server.wait_for_log("dropping events that came after the turn's end")

    if not is_new:
        # That server closes the queue when `execute` returns, and leaves the task working for ever.
        expected[("later complete",)] = ended("WORKING")
    own = subprocess.run(
        [python, AGENTS / "sdk_server.py", json.dumps(list(expected))], capture_output=True, text=True, timeout=60
    )
    assert own.returncode == 0, own.stderr
    assert dict(zip(expected, json.loads(own.stdout), strict=True)) == expected


def test_a_protocol_error_ends_a_stream_and_is_the_status_of_its_task(server):
    first, *_, last = server.stream("refuse late")
    assert (last["error"]["status"], last["error"]["message"]) == ("FAILED_PRECONDITION", "not on Sundays")
    task = server.task(first["task"]["id"])
    assert (state(task), said(task)) == ("FAILED", "not on Sundays")


def test_work_that_outlives_execute_delivers_or_fails_the_task(server):
    assert converse(server, ["no state"]) == ended("COMPLETED", "all")
    assert converse(server, ["later return"]) == ended("COMPLETED", "late")
    assert converse(server, ["later ask"]) == ended("INPUT_REQUIRED", "late")
    assert converse(server, ["later crash"]) == ended("FAILED", "late")
    server.wait_for_log("KeyError: .*broke midway")
    silent = server.send("later nothing")
    assert state(silent) == "FAILED"
    assert "ended without sending anything" in said(silent)


def test_work_that_outlives_a_question_delivers_or_fails_the_task(server):
    assert converse(server, ["asked, slow"]) == ended("INPUT_REQUIRED", "late")
    assert converse(server, ["asked, complete"]) == ended("COMPLETED", "late")
    assert converse(server, ["asked, crash"]) == ended("FAILED", "late")
    server.wait_for_log("KeyError: .*broke midway")
    assert output(server.wait_for_state(server.start("sign in"), "COMPLETED")) == ["late"]


@pytest.mark.parametrize("words", ["ask", "ask and store", "ask beside other work"])
def test_a_question_does_not_wait_unless_a_task_of_the_executor_can_deliver(server, words):
    server.send("echo")
    began = time.monotonic()
    assert state(server.send(words)) == "INPUT_REQUIRED"
    assert time.monotonic() - began < 1


@pytest.mark.parametrize("line", ["1.x"])
def test_silent_work_lets_the_question_go_and_the_next_turn_has_its_output_or_fails(server, tmp_path):
    kept, lost = [server.start("asked, stuck") for _ in range(2)]
    for task_id in (kept, lost):
        assert output(server.wait_for_state(task_id, "INPUT_REQUIRED")) == []
    (tmp_path / "go").touch()
    server.wait_for_log("delivered(?s:.*)delivered")
    task = server.send("ask", taskId=kept)
    assert (state(task), output(task)) == ("INPUT_REQUIRED", ["late", "draft"])

    assert state(server.send("exit")) == "FAILED"
    assert state(server.send("that", taskId=kept)) == "COMPLETED"
    task = server.send("that", taskId=lost)
    assert state(task) == "FAILED"
    assert "left work running after its question" in said(task)


def test_the_queue_of_a_question_delivers_to_the_turn_of_its_answer(server):
    assert converse(server, ["ask and store", "use the stored queue"]) == ended("COMPLETED", "late")


def test_output_after_a_question_that_cannot_be_kept_fails_the_task(server):
    asked = server.send("ask and store")
    server.send("flood the stored queue")
    task = server.send("that", taskId=asked["id"])
    assert state(task) == "FAILED"
    assert "no room to keep it" in said(task)


@pytest.mark.parametrize("line", ["0.3"])
def test_a_final_question_does_not_wait_for_execute_to_return(server):
    assert state(server.send("ask and linger")) == "INPUT_REQUIRED"


def test_a_rerun_leaves_only_its_own_output(python, serve, tmp_path):
    server = serve("--worker", command("executor.py", python), "--max-attempts", "2")
    task_id = server.start("die once")
    wait_for(lambda: output(server.task(task_id)) == ["one", "two"])
    (tmp_path / "died").touch()
    assert output(server.wait_for_state(task_id, "COMPLETED")) == ["one"]


def test_a_card_in_the_form_of_0_3_is_served(server):
    card = wait_for(lambda: (card := server.call("/.well-known/agent-card.json"))["name"] == "Executor" and card)
    assert [skill["id"] for skill in card["skills"]] == ["echo"]
    assert "9999/" not in json.dumps(card)


def test_every_kind_of_part_passes_both_ways(server):
    parts = [
        {"data": {"a": [1, None]}, "metadata": {"k": "v"}},
        {"raw": "+/8=", "filename": "a", "mediaType": "b/c"},
        {"url": "https://example.com/x"},
    ]
    task = server.send("echo", parts=parts)
    assert state(task) == "COMPLETED"
    echoed = [{"text": "echo"}, *parts, {"text": "!"}]
    assert task["artifacts"] == [{"artifactId": "echo", "parts": echoed, "metadata": {"n": 1}}]


def test_the_context_describes_the_request_and_a_message_is_a_direct_reply(server):
    earlier = server.send("echo")["id"]
    request = {"metadata": {"k": "v"}, "configuration": {"acceptedOutputModes": ["text/plain"]}}
    wait_for(lambda: server.call("/.well-known/agent-card.json")["capabilities"].get("extensions"))
    headers = {"A2A-Extensions": "urn:example:loud"}
    reply = server.send("describe", request=request, headers=headers, referenceTaskIds=[earlier])
    assert "taskId" not in reply
    assert json.loads(text(reply)) == {
        "user": "key:alice",
        "metadata": {"k": "v"},
        "related": [earlier],
        "modes": ["text/plain"],
        "extensions": ["urn:example:loud"],
    }


def test_a_follow_up_that_sends_the_task_back_repeats_nothing(server):
    asked = server.send("ask")
    assert (state(asked), said(asked)) == ("INPUT_REQUIRED", "Which?")
    task = server.send("that", taskId=asked["id"])
    assert (state(task), output(task)) == ("COMPLETED", ["draft", "that!"])
    assert [text(message) for message in task["history"]] == ["ask", "Which?", "that"]


def test_a_cancel_calls_cancel_and_then_ends_execute(server):
    task_id = server.start("hold")
    server.wait_for_log("holding")
    assert state(server.cancel(task_id)) == "CANCELED"
    server.wait_for_log("cancel was called(?s:.*)execute ended")


def test_an_executor_that_raises_fails_its_task(server):
    assert state(server.send("crash")) == "FAILED"
    server.wait_for_log("KeyError: .*a secret")


def test_an_executor_that_returns_with_no_result_completes_nothing(server):
    assert converse(server, ["pending"]) == ended("FAILED")
    assert converse(server, ["ask", "say nothing"]) == ended("INPUT_REQUIRED", "draft")


@pytest.mark.parametrize(("declared", "ending"), [("", "FAILED"), ("yes", "COMPLETED")])
def test_an_executor_runs_again_after_a_crash_only_if_it_is_declared_resumable(python, serve, declared, ending):
    server = serve("--worker", command("executor.py", python), env={"RESUMABLE": declared})
    assert state(server.send("exit once")) == ending
