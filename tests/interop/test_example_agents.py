"""examples/agent.py and examples/agent.mjs."""

import json
import shlex
import sys

import pytest

from support import ROOT
from support.processes import run
from support.rest import message, state, status_text, streamed_texts, texts

pytestmark = pytest.mark.parametrize(
    "command",
    [[sys.executable, str(ROOT / "examples/agent.py")], ["node", str(ROOT / "examples/agent.mjs")]],
    ids=["python", "javascript"],
)


def test_ping_gets_a_direct_reply(serve, command):
    assert texts(serve("--exec-json", shlex.join(command)).rest.send("ping")["message"]) == ["pong"]


def test_the_greeting_is_remembered_across_a_crash(serve, command):
    server = serve("--exec-json", shlex.join(command))
    asked = server.rest.task("안녕")
    assert (state(asked), status_text(asked)) == ("INPUT_REQUIRED", "Who is it for?")

    server.kill()
    server.start()
    events = list(server.rest.stream("Ada", taskId=asked["id"]))
    assert streamed_texts(events) == ["안녕", ", ", "Ada", "!"]
    assert state(events[-1]["statusUpdate"]) == "COMPLETED"


def test_a_rerun_starts_after_the_last_saved_chunk(command):
    turn = {"message": message("Ada"), "attempt": 2, "checkpoint": {"greeting": "Hello", "sent": 2}}
    lines = run(*command, input=json.dumps(turn) + "\n").splitlines()
    assert streamed_texts(map(json.loads, lines)) == ["Ada", "!"]


def test_the_javascript_agent_orders_its_card_in_a_step(serve, command):
    metadata = serve("--exec-json", shlex.join(command)).rest.task("Hello").get("metadata", {})
    assert metadata.get("order", "").startswith("card-") == (command[0] == "node")
