"""Each framework calls a2ad, which serves peers/assistant.py.

Where a framework falls short by itself, a test asserts what it does, so that an upgrade which mends it is noticed.
"""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from model import GREETING, STORY
from peer import PEERS, Client, environment, interpreter
from support import ROOT
from support.manual import code_blocks
from support.processes import ENV, wait_for
from support.rest import state

only = pytest.mark.only

# What identifies each framework's example in the manual.
EXAMPLES = {
    "adk": "from google.adk",
    "strands": "from strands",
    "crewai": "from crewai import",
    "microsoft": "from agent_framework",
    "fasta2a": "from fasta2a",
    "python": "import ClientFactory",
    "javascript": "@a2a-js/sdk",
}


@pytest.fixture(scope="module")
def client(framework, model, folder):
    with Client(framework, model, folder) as client:
        yield client


@pytest.fixture
def server(serve, model):
    command = shlex.join([sys.executable, str(PEERS / "assistant.py")])
    return serve("--exec-json", command, env={"OPENAI_BASE_URL": f"{model.url}/v1"})


def tasks(server):
    return server.rest.call("GET", "/tasks")["tasks"]


def states(server):
    return [state(task) for task in tasks(server)]


def joined(client, text):
    """The model's text as the client reports it. CrewAI puts a space between chunks, which here are words."""
    return text.replace(" ", "  ") if client.framework == "crewai" else text


def test_a_plain_answer_arrives_whole(client, server):
    assert client.all("chat", server.url, "Say hello.") == [joined(client, GREETING)]
    assert states(server) == ["COMPLETED"]


def test_the_same_text_sent_twice_runs_twice(client, server):
    """Each message has an id of its own, so the second is not taken for a repeat."""
    for _ in range(2):
        assert client.all("chat", server.url, "Say hello.") == [joined(client, GREETING)]
    assert states(server) == ["COMPLETED", "COMPLETED"]


@only("microsoft")
def test_microsoft_passes_equal_answers_on_under_one_id_and_each_runs(client, server):
    """Its `_prepare_message_for_a2a` keeps a message's id, which for an answer is that of its artifact."""
    for _ in range(2):
        client.all("relay", server.url, "Say hello.")
    ids = [task["history"][0]["messageId"] for task in tasks(server)]
    assert (len(ids), ids.count("answer")) == (4, 2)


def test_the_output_of_a_plain_program_arrives_whole(client, serve):
    server = serve("--exec", "printf one; sleep 0.2; printf two")
    assert client.all("chat", server.url, "Count.") == ["one two" if client.framework == "crewai" else "onetwo"]


@only("strands", "microsoft", "fasta2a", "python", "javascript")
def test_a_streamed_answer_starts_before_the_agent_has_finished(client, server, pause):
    pieces = client.each("stream", server.url, "Tell a story.")
    assert next(filter(None, pieces)) == "Once "
    assert states(server) == ["WORKING"]
    pause.over.set()
    assert "Once " + "".join(pieces) == STORY


@only("adk")
def test_adk_keeps_only_the_last_chunk_when_it_streams(client, serve):
    """Its `_handle_a2a_response` marks every other chunk as partial, and expects the last to repeat them.

    That is why agent-card.http.json offers no streaming.
    """
    demo = serve("--card-bindings", "jsonrpc")
    assert client.all("stream", demo.url, "stream 3") == [[f"{number:032}", number == 2] for number in range(3)]


@only("crewai")
def test_crewai_reports_the_size_of_each_chunk_as_it_arrives(client, server, pause):
    sizes = client.each("stream", server.url, "Tell a story.")
    assert next(sizes) == len("Once ")
    assert states(server) == ["WORKING"]
    pause.over.set()
    assert len("Once ") + sum(sizes) == len(STORY)


@only("adk", "strands", "microsoft", "fasta2a")
def test_the_model_calls_a2ad_as_a_tool(client, server):
    [answer] = client.all("delegate", server.url, f"Ask {server.url} this: Say hello.")
    result = answer.removeprefix("The tool said: ")
    if client.framework == "adk":
        result = json.loads(result)["result"]
    elif client.framework == "strands":
        result = "".join(block["text"] for block in json.loads(result)["message"]["content"])
    assert result == GREETING


@only("crewai")
def test_crewai_shows_its_model_messages_but_not_artifacts(client, serve):
    demo = serve()
    assert client.all("delegate", demo.url, "say a message", {}) == ["Heard: a message"]
    assert client.all("delegate", demo.url, "an artifact", {}) == ["Heard: "]
    assert client.all("delegate", demo.url, "an artifact", {"trust_remote_completion_status": True}) == ["an artifact"]


@only("python", "javascript")
def test_an_sdk_sees_the_agent_call_a_tool(client, server):
    call, *pieces = client.all("stream", server.url, "What is the weather in Paris?")
    assert call == {"tool": "get_weather", "arguments": {"city": "Paris"}}
    assert "".join(pieces) == "The tool said: Sunny in Paris"


@only("adk", "crewai", "microsoft", "fasta2a", "python", "javascript")
def test_a_second_message_continues_the_conversation(client, server):
    answers = client.all("chat", server.url, "My name is Ada.", "What is my name?")
    assert answers == ["Noted.", joined(client, "Your name is Ada.")]
    assert client.all("chat", server.url, "What is my name?") == [joined(client, "I do not know.")]


@only("adk", "crewai", "microsoft", "fasta2a", "python", "javascript")
def test_a_question_is_answered_in_the_same_task(client, server):
    assert client.all("chat", server.url, "Book a table.", "two") == ["For how many?", "Booked for two"]
    assert states(server) == ["COMPLETED"]


@only("strands")
def test_strands_sees_a_question_but_starts_anew_with_every_message(client, server):
    """Its `convert_input_to_message` sets neither a context id nor a task id."""
    assert client.all("chat", server.url, "My name is Ada.", "What is my name?") == ["Noted.", "I do not know."]
    assert client.all("chat", server.url, "Book a table.", "two") == ["For how many?", "Unscripted: two"]
    assert len({task["contextId"] for task in tasks(server)}) == 4


@only("microsoft", "python", "javascript")
def test_the_client_cancels_its_task(client, server):
    """The other clients have no call that cancels a task."""
    assert client.all("cancel", server.url, "Tell a story.") == ["canceled"]
    assert states(server) == ["CANCELED"]


def test_a_cancel_from_elsewhere_ends_the_call(client, server):
    """Each client returns what there is of the answer, except CrewAI, which reports no response."""
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.all, "chat", server.url, "Tell a story.")
        [task] = wait_for(lambda: tasks(server), "the task is stored")
        server.rest.await_task(task["id"], lambda task: "artifacts" in task, "the first word is stored")
        server.rest.cancel(task["id"])
        assert call.result() == ([] if client.framework == "crewai" else ["Once "])
    assert states(server) == ["CANCELED"]


def test_the_example_in_the_manual_counts_three_words(framework, serve, model, folder):
    language, *flags = ("js", "--input-type=module") if framework == "javascript" else ("python",)
    [example] = [block for block in code_blocks("docs/frameworks.md", language) if EXAMPLES[framework] in block]
    done = subprocess.run(
        [interpreter(framework), *flags, "-"],
        input=example.replace("127.0.0.1:50051", serve("--exec", "wc -w").address),
        # Node looks for packages from its working folder.
        cwd=ROOT / "tests/frameworks" if framework == "javascript" else folder,
        env=ENV | environment(model, folder),
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    assert "3" in done.stdout.splitlines(), done.stdout
