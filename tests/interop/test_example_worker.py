"""examples/worker.mjs, as a local worker and as a remote one."""

import shlex
import shutil
import signal
import sys

import pytest

from support import ROOT
from support.processes import Process, free_port, run, wait_for
from support.rest import Rest, artifact, state, streamed_texts, texts
from support.server import BINARY

# The worker takes two seconds over this, so that a test can act in the middle of the turn.
SPEECH = " ".join(f"word{number}" for number in range(40))
KEY = "k" * 32


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Node looks for packages beside a script, so the example runs from a copy."""
    folder = tmp_path_factory.mktemp("example")
    (folder / "node_modules").symlink_to(ROOT / "tests/interop/node_modules")
    run(BINARY, "proto", folder / "schema")
    return ["node", str(shutil.copy(ROOT / "examples/worker.mjs", folder)), str(folder / "schema")]


@pytest.fixture
def server(serve, tmp_path):
    """A server for remote workers, which keeps its port through a restart."""
    (tmp_path / "keys").write_text(f"node {KEY}\n")
    flags = ["--api-keys", tmp_path / "keys", "--allow-worker", "key:node", "--max-attempts", "2"]
    return serve(*flags, env={"A2AD_LISTEN": f"127.0.0.1:{free_port()}"})


@pytest.fixture
def rest(server):
    return Rest(server.url, {"Authorization": f"Bearer {KEY}"})


@pytest.fixture
def dial(server, command, cleanup, tmp_path_factory):
    """Start a remote worker."""

    def dial(key=KEY):
        env = {"A2AD_URL": server.url, "A2AD_KEY": key}
        return cleanup.enter_context(Process(command, tmp_path_factory.mktemp("worker"), env))

    return dial


def start_speech(rest, speech=SPEECH):
    return rest.await_task(rest.start(speech), lambda task: "artifacts" in task, "the first word is stored")["id"]


def answer(task):
    assert state(task) == "COMPLETED", task
    return "".join(texts(artifact(task, "answer")))


def test_a_local_worker_streams_each_word(serve, command):
    events = list(serve("--worker", shlex.join(command)).rest.stream("hello there 안녕"))
    assert streamed_texts(events) == ["HELLO ", "THERE ", "안녕"]
    assert state(events[-1]["statusUpdate"]) == "COMPLETED"


def test_a_cancel_stops_the_turn(rest, dial):
    worker = dial()
    assert state(rest.cancel(start_speech(rest, SPEECH * 50))) == "CANCELED"
    wait_for(lambda: "was stopped" in worker.log(), "the worker stops the turn")
    assert answer(rest.task("next")) == "NEXT"


def test_sigterm_lets_the_turn_finish(rest, dial):
    worker = dial()
    task_id = start_speech(rest)
    assert worker.stop(signal.SIGTERM) == 0
    assert answer(rest.await_end(task_id)) == SPEECH.upper()


def test_another_worker_goes_on_from_the_last_word(rest, dial):
    worker = dial()
    task_id = start_speech(rest)
    worker.kill()
    dial()
    assert answer(rest.await_end(task_id)) == SPEECH.upper()


def test_the_worker_connects_again_after_a_restart(server, rest, dial):
    dial()
    assert answer(rest.task("before")) == "BEFORE"
    server.kill()
    server.start()
    assert answer(rest.task("after")) == "AFTER"


@pytest.mark.parametrize("status", [404, 403])
def test_the_worker_outlasts_what_a_proxy_answers_for_the_server(server, rest, dial, tmp_path_factory, status):
    worker = dial()
    assert answer(rest.task("before")) == "BEFORE"
    server.kill()
    port = server.address.rpartition(":")[2]
    proxy = [sys.executable, ROOT / "python/tests/lone_proxy.py", port, f":status={status}"]
    with Process(proxy, tmp_path_factory.mktemp("proxy")):
        wait_for(lambda: f"status code {status}" in worker.log(), "the proxy answers")
    server.start()
    assert answer(rest.task("after")) == "AFTER"


def test_a_refused_key_ends_the_worker(dial):
    worker = dial(key="wrong")
    assert worker.child.wait(timeout=30) == 1
    assert "UNAUTHENTICATED" in worker.log()
