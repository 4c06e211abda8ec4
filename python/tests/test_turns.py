"""What an agent can read, emit and return."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import LEASE_SECONDS, SHORT_LEASE, command, output, said, state, text, wait_for


def cancel_a_running_turn(server):
    task_id = server.start("hold never")
    server.wait_for_log("holding")
    server.cancel(task_id)


def test_a_turn_sees_the_request_as_plain_values(server):
    parts = [{"data": 3}, {"raw": "aGk=", "filename": "a", "mediaType": "b/c"}, {"url": "https://example.com/x"}]
    request = {"metadata": {"k": "v"}, "configuration": {"acceptedOutputModes": ["text/plain"]}}
    headers = {"A2A-Extensions": "urn:example:loud", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    wait_for(lambda: server.call("/.well-known/agent-card.json")["name"] == "Scripted")
    reply = server.send("describe", parts=parts, request=request, headers=headers, contextId="c", messageId="m")
    seen = reply["parts"][0]["data"]
    assert seen.pop("task_id")
    assert seen.pop("message")["messageId"] == "m"
    assert "1" * 32 in seen.pop("trace")["traceparent"]
    assert seen == {
        "text": "describe",
        "data": [3],
        "types": ["int"],
        "files": [["a", "b/c", "b'hi'", None], ["", "", "None", "https://example.com/x"]],
        "caller": "key:alice",
        "attempt": 1,
        "context_id": "c",
        "task": None,
        "metadata": {"k": "v"},
        "accepted_output_modes": ["text/plain"],
        "extensions": ["urn:example:loud"],
    }


def test_text_files_data_progress_and_metadata_reach_the_task(host):
    task = host("scripted.py").send("produce")
    assert (state(task), task["metadata"], text(task["history"][1])) == ("COMPLETED", {"cost": 2}, "busy")
    assert [(artifact["name"], *artifact["parts"]) for artifact in task["artifacts"]] == [
        ("output", {"text": "ab"}),
        ("dot.png", {"raw": "iVBORw==", "filename": "dot.png", "mediaType": "image/png"}),
        ("far", {"url": "https://example.com/far", "filename": "far", "mediaType": "text/csv"}),
        ("data", {"data": [1, None]}),
        ("data", {"data": {"second": True}}),
    ]


def test_a_stream_carries_each_chunk_and_closes_the_artifact(server):
    updates = [event["artifactUpdate"] for event in server.stream("flood 2 1") if "artifactUpdate" in event]
    chunks = [(text(update["artifact"]), update.get("append"), update.get("lastChunk")) for update in updates]
    assert chunks == [("x", None, None), ("x", True, None), ("", True, True)]


def test_each_outcome_ends_the_turn_in_its_own_way(host):
    agent = host("scripted.py")
    states = {"ask": "INPUT_REQUIRED", "require_auth": "AUTH_REQUIRED", "fail": "FAILED", "reject": "REJECTED"}
    for how, wanted in states.items():
        task = agent.send(f"end {how}")
        assert (state(task), said(task)) == (wanted, "because")
    assert state(agent.send("end silently")) == "COMPLETED"
    assert text(agent.send("end reply")) == "because"


def test_a_turn_may_give_up_or_be_unavailable(server):
    assert state(server.send("end cut_short")) == "FAILED"
    assert server.send("end unavailable")["status"] == "UNAVAILABLE"


def test_queries_find_only_the_callers_tasks(server):
    first, foreign = server.send("produce", contextId="c")["id"], server.send("produce", caller="bob")["id"]
    seen = server.send(f"look {first}", contextId="c", referenceTaskIds=[first, foreign])["parts"][0]["data"]
    assert seen == {"references": [first], "context": [first], "found": [first]}
    assert server.send(f"look {foreign}")["parts"][0]["data"]["found"] == []


@pytest.mark.parametrize(
    ("how", "logged"),
    [
        ("raise", "Traceback(?s:.*)KeyError: .*a secret"),
        ("exit", "SystemExit: 3"),
        ("cancel", "CancelledError"),
        ("return", "the agent returned a dict"),
        ("unreturned", "made an outcome but returned None"),
        ("unawaited", "turn.write and never awaited it"),
        ("step", "the result of step .*open.* has the type object"),
    ],
)
def test_an_agent_that_raises_fails_only_its_task_and_logs_why(server, how, logged):
    before = text(server.send("pid"))
    task = server.send(f"crash {how}")
    assert state(task) == "FAILED"
    assert "secret" not in said(task)
    server.wait_for_log(logged)
    assert text(server.send("pid")) == before


@pytest.mark.parametrize("how", ["raise", "return", "unreturned", "unawaited", "step"])
def test_a_turn_that_raises_saves_no_memory(host, how):
    agent = host("scripted.py")
    assert state(agent.send(f"crash {how}")) == "FAILED"
    assert text(agent.send("count")) == "1"


def test_a_local_workers_traceback_is_logged_once(server):
    server.send("crash raise")
    cancel_a_running_turn(server)
    server.wait_for_log("stopped: canceled")
    server.wait_for_log("Traceback")
    assert server.log().count("Traceback") == 1


def test_artifacts_are_found_by_name_in_the_context(server):
    task = server.send("produce", contextId="c")
    assert server.send("named dot.png", contextId="c")["parts"][0]["data"] == [[task["id"], task["artifacts"][1]]]
    assert server.send("named dot.png")["parts"][0]["data"] == []


def test_a_messages_steps_may_be_as_large_as_a_task(serve):
    server = serve("--worker", command(), "--max-task-size", "64KiB")
    assert state(server.send("hoard 5")) == "COMPLETED"
    assert state(server.send("hoard 20")) == state(server.send("flood 20 10000")) == "FAILED"


def test_oversized_output_fails_only_its_turn(serve, tmp_path):
    server = serve("--worker", command(), "--max-request-size", "64KiB")
    other = server.start("hold go")
    assert state(server.send("flood 1 3000000")) == state(server.send("crash memory")) == "FAILED"
    assert state(server.send("crash state")) == "FAILED"
    server.wait_for_log("an event has .* smaller pieces(?s:.*)turn.memory has(?s:.*)with turn.state, has")
    assert output(server.send("flood 100 60000")) == ["x" * 6_000_000]
    (tmp_path / "go").touch()
    server.wait_for_state(other, "COMPLETED")


def test_a_message_may_be_larger_than_grpcs_default_limit(server):
    assert text(server.send("pid" + " " * 5_000_000)).isdigit()


def test_a_canceled_coroutine_can_read_why(server):
    cancel_a_running_turn(server)
    server.wait_for_log("stopped: canceled")


@pytest.mark.parametrize(("flags", "reason"), [(("--timeout", "3s"), "timed_out"), (("--drain", "100ms"), "draining")])
def test_a_coroutine_that_takes_too_long_can_read_why_it_was_stopped(serve, worker, flags, reason):
    server = serve("--allow-worker", "key:fleet", *flags)
    running = worker(server)
    server.start("hold never")
    running.wait_for_log("holding")
    if reason == "draining":
        server.process.terminate()
    running.wait_for_log(f"stopped: {reason}")


def test_a_blocked_loop_is_not_taken_for_dead_and_holds_no_output_back(serve):
    server = serve("--worker", command(), *SHORT_LEASE)
    task_id = server.start(f"block {2 * LEASE_SECONDS}")
    wait_for(lambda: output(server.task(task_id)) == ["before"])
    assert output(server.wait_for_state(task_id, "COMPLETED")) == ["before after"]


def test_plain_functions_run_side_by_side_on_threads(serve):
    server = serve("--worker", command("blocking.py"))
    with ThreadPoolExecutor(40) as clients:
        tasks = list(clients.map(server.send, ["meet"] * 40))
    assert {(state(task), said(task), *output(task)) for task in tasks} == {("INPUT_REQUIRED", "0 others", "MEET")}


def test_a_plain_function_is_stopped_at_its_next_call(serve):
    server = serve("--worker", command("blocking.py"))
    task_id = server.start("spin")
    wait_for(lambda: output(server.task(task_id)))
    server.cancel(task_id)
    server.wait_for_log("stopped: canceled")


def test_a_turns_clock_is_the_real_one(server):
    began = time.time()
    assert began + 0.2 <= float(said(server.send("nap 0.2"))) <= time.time()


def test_one_write_may_have_several_mebibytes(host):
    assert output(host("scripted.py").send(f"flood 1 {5 << 20}")) == ["x" * (5 << 20)]
