"""`--upstream` in front of real agents on the official SDKs. peers/agent.py lists their commands."""

import pytest

from support import BINDINGS
from support.processes import wait_for
from support.rest import Refused, Rest, artifact, state, status_text, texts
from support.sdk_agents import COMMANDS, SdkAgent

KINDS = [(sdk, binding, "streaming") for sdk in COMMANDS for binding in BINDINGS]
KINDS += [("python", "JSONRPC", "polling"), ("javascript", "HTTP+JSON", "polling")]


@pytest.fixture(scope="module", params=KINDS, ids="-".join)
def shared_agent(request, tmp_path_factory):
    with SdkAgent(*request.param, tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture
def agent(shared_agent):
    yield shared_agent
    if shared_agent.child.poll() is not None:
        shared_agent.start()


@pytest.fixture
def front(serve, agent):
    return serve("--upstream", agent.url)


@pytest.fixture
def stop_file(tmp_path):
    """`count` runs until this file exists."""
    yield tmp_path / "stop"
    (tmp_path / "stop").touch()


def seen(task):
    return artifact(task, "seen")["parts"][0]["data"]


def chunks(task):
    return "".join(texts(artifact(task, "out"))).split()


def await_chunks(rest, task_id, count):
    return rest.await_task(task_id, lambda task: len(chunks(task)) >= count, f"there are {count} chunks")


def test_the_card_is_the_agents_with_our_interfaces(front):
    card = front.rest.card()
    assert (card["name"], [skill["id"] for skill in card["skills"]]) == ("SDK agent", ["obey"])
    assert card["defaultOutputModes"] == ["text/plain", "image/png"]
    assert card["capabilities"]["streaming"]
    assert [each["url"] for each in card["supportedInterfaces"]] == [front.url, front.url, front.address]


def test_a_direct_message_stays_one(front):
    reply = front.rest.send("say hello", contextId="mine")["message"]
    assert (texts(reply), reply["contextId"]) == (["hello"], "mine")
    assert front.rest.call("GET", "/tasks")["totalSize"] == 0


def test_artifacts_pass_through_under_our_ids(front):
    parts = [
        {"text": "안녕"},
        {"raw": "AP/+/Q==", "filename": "a.png", "mediaType": "image/png"},
        {"url": "https://files.invalid/a"},
        {"data": {"n": [1, 2.5]}, "metadata": {"k": "v"}},
    ]
    first, *updates = front.rest.stream("", parts=parts)
    task = front.rest.get(first["task"]["id"])
    assert state(task) == "COMPLETED"
    assert artifact(task, "out") == {"artifactId": "out", "name": "echo", "parts": parts}
    ids = {(body["taskId"], body["contextId"]) for update in updates for body in update.values()}
    assert ids == {(task["id"], task["contextId"])}


@pytest.mark.parametrize(("command", "ending"), [("fail", "FAILED"), ("reject", "REJECTED")])
def test_a_bad_ending_keeps_its_reason(front, command, ending):
    task = front.rest.task(command)
    assert (state(task), status_text(task)) == (ending, f"because of {command}")


@pytest.mark.parametrize(("command", "waiting"), [("ask", "INPUT_REQUIRED"), ("auth", "AUTH_REQUIRED")])
def test_an_answer_reaches_the_same_remote_task_after_a_restart(front, agent, command, waiting):
    asked = front.rest.task(command)
    assert (state(asked), status_text(asked)) == (waiting, f"because of {command}")
    assert asked["status"]["message"]["taskId"] == asked["id"]

    front.kill()
    front.start()
    done = front.rest.task("Friday", taskId=asked["id"])
    assert (state(done), chunks(done)) == ("COMPLETED", ["Friday"])
    assert [texts(each) for each in done["history"]] == [[command], [f"because of {command}"], ["Friday"]]
    assert done["artifacts"] == agent.rest.get(seen(asked)["taskId"])["artifacts"]


def test_a_restart_does_not_send_the_message_again_to_an_agent_that_waits_for_credentials(front, agent):
    asked = front.rest.task("auth")
    for _ in range(2):
        front.kill()
        front.start()
        assert state(front.rest.get(asked["id"])) == "AUTH_REQUIRED"
    front.rest.task("Friday", taskId=asked["id"])
    history = agent.rest.get(seen(asked)["taskId"])["history"]
    assert [texts(each) for each in history if each["role"] == "ROLE_USER"] == [["auth"], ["Friday"]]


def test_a_remote_task_that_went_on_by_itself_is_caught_up_with(front, agent):
    asked = front.rest.task("ask")
    remote = agent.rest.task("Monday", taskId=seen(asked)["taskId"])
    done = front.rest.task("Friday", taskId=asked["id"])
    assert (state(done), done["artifacts"]) == ("COMPLETED", remote["artifacts"])


def test_references_are_translated_and_unknown_ones_stay_behind(front):
    first = front.rest.task("flight")
    second = front.rest.task("hotel", contextId=first["contextId"], referenceTaskIds=[first["id"], "unknown"])
    assert seen(second)["references"] == [seen(first)["taskId"]]
    assert seen(second)["contextId"] == seen(first)["contextId"]


def test_two_callers_with_one_context_id_stay_apart(serve, agent, tmp_path):
    keys = {name: f"{name}-0123456789abcdef" for name in ("alice", "bob")}
    (tmp_path / "keys").write_text("".join(f"{name} {key}\n" for name, key in keys.items()))
    front = serve("--upstream", agent.url, "--api-keys", tmp_path / "keys")
    alice, bob = (Rest(front.url, {"Authorization": f"Bearer {key}"}) for key in keys.values())

    hers = alice.task("one", contextId="shared")
    his = bob.task("two", contextId="shared", referenceTaskIds=[hers["id"], seen(hers)["taskId"]])
    assert hers["contextId"] == his["contextId"] == "shared"
    assert seen(his)["contextId"] != seen(hers)["contextId"]
    assert seen(his)["references"] == []
    assert seen(his)["headers"]["authorization"] == ""
    assert seen(alice.task("three", contextId="shared"))["contextId"] == seen(hers)["contextId"]


def test_a_cancel_reaches_a_running_task(front, agent, stop_file):
    task = await_chunks(front.rest, front.rest.start(f"count {stop_file}"), 1)
    assert state(front.rest.cancel(task["id"])) == "CANCELED"
    assert state(agent.rest.await_end(seen(task)["taskId"])) == "CANCELED"


def test_a_cancel_reaches_a_waiting_task(front, agent):
    task = front.rest.task("ask")
    assert state(front.rest.cancel(task["id"])) == "CANCELED"
    remote = agent.rest.await_task(
        seen(task)["taskId"], lambda each: state(each) != "INPUT_REQUIRED", "it stops waiting"
    )
    assert state(remote) == "CANCELED"


@pytest.mark.parametrize("how", ["killed", "drained"])
def test_a_restarted_front_rejoins_with_no_chunk_lost_or_doubled(serve, agent, stop_file, how):
    front = serve("--upstream", agent.url, "--drain", "100ms")
    task = await_chunks(front.rest, front.rest.start(f"count {stop_file}"), 3)
    remote_id = seen(task)["taskId"]
    for _ in range(2):
        front.kill() if how == "killed" else front.stop()
        missed = len(chunks(await_chunks(agent.rest, remote_id, len(chunks(agent.rest.get(remote_id))) + 3)))
        front.start()
        await_chunks(front.rest, task["id"], missed + 3)

    stop_file.touch()
    done = front.rest.await_end(task["id"])
    assert state(done) == "COMPLETED"
    assert chunks(done) == [str(number) for number in range(len(chunks(agent.rest.get(remote_id))))]


def test_a_task_that_ended_while_the_front_was_down_is_fetched_whole(front, agent, stop_file):
    task = await_chunks(front.rest, front.rest.start(f"count {stop_file}"), 3)
    front.kill()
    await_chunks(agent.rest, seen(task)["taskId"], len(chunks(task)) + 5)
    stop_file.touch()
    remote = agent.rest.await_end(seen(task)["taskId"])

    front.start()
    done = front.rest.await_end(task["id"])
    assert (state(done), seen(done), chunks(done)) == ("COMPLETED", seen(remote), chunks(remote))


def test_an_agent_that_is_down_is_unavailable_and_then_has_forgotten_its_tasks(front, agent, stop_file):
    running = await_chunks(front.rest, front.rest.start(f"count {stop_file}"), 1)
    waiting = front.rest.task("ask")

    agent.kill()
    # A message that is written to a connection which has just died counts as cut off, and not as refused.
    wait_for(lambda: "cannot read the remote task" in front.log(), "the front misses the agent")
    with pytest.raises(Refused) as refusal:
        front.rest.send("hello")
    assert refusal.value.status == "UNAVAILABLE"
    assert front.rest.call("GET", "/tasks")["totalSize"] == 2

    agent.start()
    for task in front.rest.await_end(running["id"]), front.rest.task("Friday", taskId=waiting["id"]):
        assert state(task) == "FAILED"
        assert "no longer" in status_text(task)
    assert state(front.rest.task("hello")) == "COMPLETED"


def allowing_its_origin(agent):
    """The flags that let a token reach an agent whose gRPC interface has a port of its own."""
    address = Rest(agent.url).card()["supportedInterfaces"][0]["url"]
    return ["--upstream", agent.url, "--upstream-allow-origin", address if "://" in address else f"http://{address}"]


def test_a_token_from_the_environment_goes_as_a_bearer(serve, agent):
    front = serve(*allowing_its_origin(agent), env={"A2AD_UPSTREAM_TOKEN": "from-the-env"})
    assert seen(front.rest.task("hello"))["headers"]["authorization"] == "Bearer from-the-env"
    assert "from-the-env" not in front.log()


def test_a_token_from_a_file_goes_in_the_named_header(serve, agent, tmp_path):
    (tmp_path / "token").write_text("from-a-file\n")
    flags = ["--upstream-token-file", tmp_path / "token", "--upstream-token-header", "X-API-Key"]
    headers = seen(serve(*allowing_its_origin(agent), *flags).rest.task("hello"))["headers"]
    assert (headers["x-api-key"], headers["authorization"]) == ("from-a-file", "")


def test_the_callers_trace_reaches_the_agent(front):
    trace_id = "12" * 16
    task = Rest(front.url, {"traceparent": f"00-{trace_id}-{'34' * 8}-01"}).task("hello")
    assert seen(task)["headers"]["traceparent"].startswith(f"00-{trace_id}-")
