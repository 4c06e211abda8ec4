"""Each framework runs in a worker: first through examples/frameworks, and then through its own `AgentExecutor`."""

import json
import os
import shlex

import pytest

from model import GREETING, STORY, text_of
from peer import PEERS, approval, environment, interpreter
from support import ROOT
from support.rest import state, streamed_texts, texts
from support.server import Server

EXAMPLES = {"adk": "adk_agent.py", "strands": "strands_agent.py", "fasta2a": "pydantic_ai_agent.py"}

with_example = pytest.mark.only(*EXAMPLES)
with_executor = pytest.mark.only("adk", "strands")


def serve_worker(script, framework, model, folder, *arguments):
    env = environment(model, folder) | {"OPENAI_MODEL": "small-model"}
    env["PYTHONPATH"] += os.pathsep + str(ROOT / "python/src")
    home = folder / "".join([script.stem, *arguments])
    home.mkdir()
    return Server(["--worker", shlex.join([interpreter(framework), str(script), *arguments])], home, env)


@pytest.fixture(scope="module")
def example(framework, model, folder):
    with serve_worker(ROOT / "examples/frameworks" / EXAMPLES[framework], framework, model, folder) as server:
        yield server


@pytest.fixture(scope="module")
def executor(framework, model, folder):
    with serve_worker(PEERS / f"{framework}_worker.py", framework, model, folder) as server:
        yield server


def answer(task):
    assert state(task) == "COMPLETED", task
    parts = [part for artifact in task["artifacts"] for part in artifact["parts"]]
    return "".join(part.get("text", "") for part in parts).removesuffix("\n")


@with_example
def test_an_example_streams_before_the_model_has_finished(example, pause):
    events = example.rest.stream("Tell a story.")
    task_id = next(events)["task"]["id"]
    assert next(filter(None, (streamed_texts([event]) for event in events))) == ["Once "]
    assert state(example.rest.get(task_id)) == "WORKING"
    pause.over.set()
    assert "Once " + "".join(streamed_texts(events)) == STORY
    assert [texts(artifact) for artifact in example.rest.get(task_id)["artifacts"]] == [[STORY]]


@with_example
def test_an_example_remembers_the_conversation_through_a_crash(example, model):
    first = example.rest.task("My name is Ada.")
    assert answer(first) == "Noted."
    example.kill()
    example.start()
    assert answer(example.rest.task("What is my name?", contextId=first["contextId"])) == "Your name is Ada."

    request = json.loads(model.requests[-1].body)
    assert request["model"] == "small-model"
    assert [(each["role"], text_of(each)) for each in request["messages"] if each["role"] != "system"] == [
        ("user", "My name is Ada."),
        ("assistant", "Noted."),
        ("user", "What is my name?"),
    ]
    assert answer(example.rest.task("What is my name?")) == "I do not know."


@with_executor
def test_an_executor_answers_and_calls_its_tool(executor):
    assert answer(executor.rest.task("Say hello.")) == GREETING
    assert "Sunny in Paris" in answer(executor.rest.task("What is the weather in Paris?"))


@with_executor
def test_an_executor_continues_a_conversation(executor):
    context_id = executor.rest.task("My name is Ada.")["contextId"]
    assert answer(executor.rest.task("What is my name?", contextId=context_id)) == "Your name is Ada."


@with_executor
def test_an_executor_runs_a_tool_once_it_is_approved(executor, framework):
    notes = executor.folder / "notes.txt"
    notes.touch()
    task = executor.rest.task("Delete notes.txt.")
    assert (state(task), notes.exists()) == ("INPUT_REQUIRED", True)
    assert "Deleted notes.txt" in answer(executor.rest.task("", parts=[approval(framework, task)], taskId=task["id"]))
    assert not notes.exists()


@with_executor
def test_an_executor_goes_on_serving_after_a_cancel(executor, pause):
    task_id = executor.rest.start("Tell a story.")
    pause.await_reached()
    assert state(executor.rest.cancel(task_id)) == "CANCELED"
    assert answer(executor.rest.task("Say hello.")) == GREETING


@pytest.mark.only("adk")
def test_adks_new_executor_answers_and_resumes_from_its_question(framework, model, folder):
    """It sends status messages with no parts, and asks again for an approval only if it sees input-required."""
    with serve_worker(PEERS / "adk_worker.py", framework, model, folder, "--new-version") as server:
        assert answer(server.rest.task("Say hello.")) == GREETING
        assert "Sunny in Paris" in answer(server.rest.task("What is the weather in Paris?"))

        notes = server.folder / "notes.txt"
        notes.touch()
        asked = server.rest.task("Delete notes.txt.")
        assert state(asked) == "INPUT_REQUIRED"
        reminded = server.rest.task("Go on.", taskId=asked["id"])
        assert state(reminded) == "INPUT_REQUIRED"
        assert "not provided a function response" in texts(reminded["status"]["message"])[0]
        assert notes.exists()
        approved = server.rest.task("", parts=[approval(framework, asked)], taskId=asked["id"])
        assert "Deleted notes.txt" in answer(approved)
        assert not notes.exists()
