"""Calls, waits and `turn.state`. Most tests run both on the server and in `a2ad.testing`, which must agree."""

import asyncio
import json
import re
import runpy
import shutil
import threading
import time

import a2ad
import pytest
from a2ad.testing import send

from support import AGENTS, ROOT, command, output, said, state, wait_for

FAMILY = runpy.run_path(str(AGENTS / "family.py"))
TALLY = [f"turn {turn + 1} wake {turn % 3} charge {turn // 3 * 3 + 1}" for turn in range(6)]


@pytest.fixture
def family(serve, tmp_path):
    """Starts a server whose default agent may call a copy of itself."""

    def start(agent="agent", slots=64):
        worker = json.dumps(f"{command('family.py')} {agent} {slots}")
        settings = f'worker = {worker}\ncalls = ["self"]\nmax-attempts = 3\n'
        (tmp_path / "a2ad.toml").write_text(f"{settings}[agents.self]\n{settings}")
        return serve("--config", "a2ad.toml")

    return start


@pytest.fixture
def converse(host):
    """Sends a message and then each answer, and returns the task after each."""

    def send_all(first, *answers, agent="agent"):
        family = host("family.py", agent, slots=1)
        tasks = [family.send(first)]
        return tasks + [family.send(answer, answering=tasks[0]) for answer in answers]

    return send_all


def child_of(server, task, key):
    return server.call(f"/self/tasks/{task['metadata'][f'a2ad/child/{key}']['taskId']}")


def test_a_parent_waits_for_all_of_its_children_and_a_key_makes_one_child(converse):
    (task,) = converse("fan")
    assert said(task) == "children: a COMPLETED A, b COMPLETED bee, c FAILED no"


@pytest.mark.parametrize(
    ("agent", "message"),
    [("forecast", "Lima"), ("other", "Oslo"), ("forecast", {"parts": [{"text": "Oslo"}], "metadata": {"days": 2}})],
)
def test_a_key_is_refused_for_a_different_call(agent, message):
    def parent(turn):
        turn.call("city", *(("forecast", "Oslo") if turn.text == "same" else (agent, message)))
        return turn.ask(turn.await_child("city").text)

    agents = dict.fromkeys(["forecast", "other"], lambda turn: turn.text)
    first = send(parent, "same", agents=agents)
    assert send(parent, "same", after=first).children == first.children
    with pytest.raises(RuntimeError, match='the key "city" already names a different call'):
        send(parent, "different", after=first)


def test_the_server_refuses_such_a_key_in_the_same_words(family):
    task = family().send("reuse")
    assert state(task) == "FAILED"
    assert 'the key "a" already names a different call' in said(task)


def test_a_wait_for_any_child_ends_with_the_first(converse):
    assert said(converse("race")[0]) == "fast"


def test_a_timer_ends_a_wait_for_a_slow_child(converse):
    assert said(converse("deadline")[0]) == "timer"


def test_a_deadline_passes_while_a_child_is_running(converse):
    assert said(converse("impatient")[0]) == "timer"


def test_a_deadline_passes_while_a_plain_function_is_blocked():
    released = threading.Event()
    began = time.monotonic()
    try:
        result = send(FAMILY["agent"], "impatient", agents={"self": lambda turn: str(released.wait(20))})
    finally:
        released.set()
    assert result.text == "timer"
    assert 0.2 <= time.monotonic() - began < 15


def test_a_deadline_starts_at_its_wait():
    async def parent(turn):
        await turn.call("a", "self", "stall")
        if turn.woken_by:
            return turn.reply(data=time.monotonic() - turn.state["parked"])
        await asyncio.sleep(0.2)
        turn.state["parked"] = time.monotonic()
        return turn.wait(seconds=0.2)

    assert send(parent, "hi", agents={"self": FAMILY["agent"]}).message["parts"][0]["data"] >= 0.19


def test_a_childs_output_does_not_hide_its_reason(converse):
    seen = converse("inspect")[0]["status"]["message"]["parts"][0]["data"]
    assert seen == [["notes", "why", [{"code": "full"}], ["hi"]], ["B", None, [], []]]


def test_output_does_not_hide_a_reply():
    def chatty(turn):
        turn.write("notes")
        return "the answer"

    def parent(turn):
        turn.call("a", "chatty", "hi")
        turn.await_child("a")
        return turn.ask("More?")

    asked = send(parent, "hi", agents={"chatty": chatty})
    assert asked.reply is None
    for each in (asked.children["a"], send(chatty, "hi")):
        assert (each.text, each.reply) == ("notes", "the answer")


def test_a_childs_question_is_passed_to_the_user(converse):
    asked, answered = converse("relay", "red")
    assert (state(asked), said(asked)) == ("INPUT_REQUIRED", "Which?")
    assert (state(answered), said(answered)) == ("COMPLETED", "chose red")


def test_an_answer_to_a_child_counts_once_if_it_has_an_id_and_each_time_if_it_has_none(converse):
    (task,) = converse("insist")
    assert said(task) == "yes no yes ok ok"


def test_an_agent_with_one_slot_awaits_its_own_children_in_place(converse):
    assert said(converse("tree 3")[0]) == "8"


def test_steps_last_across_wakes_and_state_across_questions_too(converse):
    assert output(converse("tally 0", "yes")[1]) == TALLY


def test_a_turn_gets_its_tasks_past_only_by_asking(converse):
    seen = converse("recall", "second")[1]["status"]["message"]["parts"][0]["data"]
    assert [artifact_id.rpartition("-")[0] for artifact_id in seen.pop("artifacts")] == ["output-1"]
    assert seen == {
        "task": ["contextId", "id", "metadata", "status"],
        "first": [["recall"], ["recall"], []],
        "later": [["recall", "More?", "second", "busy"], ["second", "busy"], []],
    }


def test_a_plain_function_is_a_parent_too(converse):
    assert said(converse("parent", agent="plain")[0]) == "Which? THIS"


def test_only_detached_children_outlive_their_parent(family):
    server = family()
    task = server.send("race")
    wait_for(lambda: state(child_of(server, task, "slow")) == "CANCELED")
    wait_for(lambda: state(child_of(server, task, "free")) == "WORKING")
    children = send(FAMILY["agent"], "race", agents={"self": FAMILY["agent"]}).children
    assert [child.state[11:] for child in children.values()] == ["COMPLETED", "WORKING", "CANCELED"]


def test_a_parked_task_outlives_a_killed_server(family):
    server = family()
    task_id = server.start("tally 1")
    wait_for(lambda: output(server.task(task_id)))
    server.kill()
    assert output(family().wait_for_state(task_id, "INPUT_REQUIRED")) == TALLY[:3]


def test_a_rerun_gets_the_state_with_which_its_turn_began_and_replaces_only_its_own_output(family):
    assert output(family().send("stumble")) == ["turn 1 attempt 2", "turn 2 attempt 2"]


def test_a_call_to_an_agent_that_is_not_listed_fails_the_parent(family):
    task = family().send("stray")
    assert state(task) == "FAILED"
    assert "`calls`" in said(task)
    with pytest.raises(RuntimeError, match=r"agents=\{'stranger'"):
        send(FAMILY["agent"], "stray")


def test_a_result_can_be_answered_in_two_ways():
    asked = send(FAMILY["agent"], "relay", agents={"self": FAMILY["agent"]})
    assert asked.children["a"].question == "Which?"
    assert [send(FAMILY["agent"], answer, after=asked).text for answer in "xy"] == ["chose x", "chose y"]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda turn: turn.wait(), "needs children=, seconds= or both"),
        (lambda turn: turn.wait(children="each"), 'children="all"'),
        (lambda turn: turn.wait(seconds="1"), "a number or a timedelta"),
        (lambda turn: turn.wait(seconds=1) and None, "returned None"),
        (lambda turn: turn.wait(seconds=1) and "done", r"return turn\.wait"),
        (lambda turn: turn.call(1, "self", "hi"), "key must be a str"),
        (lambda turn: turn.call("a", print, "hi"), "names its agent"),
        (lambda turn: turn.call("a", "self", {"city": "Oslo"}), "a dict with parts"),
        (lambda turn: turn.call("a", "self", "x" * (17 << 20)), "a call has"),
        (lambda turn: turn.await_child("a"), "no call has that key"),
        (lambda turn: turn.call("a", "self", "stall") or turn.retry_child("a"), "cannot be retried"),
        (lambda turn: turn.call("a", "self", "curious") or turn.wait(children="all"), "wait for ever"),
        (lambda turn: turn.call("a", "self", "tree 8") or turn.wait(children="all"), "8 levels"),
        (lambda turn: turn.state.update(a=object()) or turn.ask("?"), r"turn.state\['a'\] has the type object"),
    ],
)
def test_a_mistake_says_what_to_do(mistake, advice):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=advice):
        send(mistake, "hi", agents={"self": FAMILY["agent"]})


def test_an_agent_that_always_waits_again_does_not_hang_its_test(monkeypatch):
    monkeypatch.setattr("a2ad._test_server._MAX_WAKES", 100)
    with pytest.raises(RuntimeError, match="woken 100 times"):
        send(lambda turn: turn.wait(seconds=1), "hi")


@pytest.mark.parametrize(
    ("name", "arguments"), [("call", "abc"), ("await_child", "a"), ("children", ""), ("answer_child", "ab")]
)
def test_a_call_that_is_never_awaited_fails_the_turn(name, arguments):
    async def forgetful(turn):
        getattr(turn, name)(*arguments)

    with pytest.raises(RuntimeError, match=f"await turn.{name}"):
        send(forgetful, "hi")


def test_the_manuals_test_passes():
    names = {"a2ad": a2ad}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/children.md").read_text(), re.DOTALL)), names)
    names["test_survey"]()


@pytest.mark.skipif(not shutil.which("jq"), reason="the script needs jq")
def test_the_manuals_shell_parent_runs(serve, tmp_path):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/children.md").read_text(), re.DOTALL)
    (tmp_path / "parent.sh").write_text(script)
    settings = 'exec-json = "sh parent.sh"\ncalls = ["research"]\n[agents.research]\nexec = "tr a-z A-Z"\n'
    (tmp_path / "a2ad.toml").write_text(settings)
    task = serve("--config", "a2ad.toml").send("hi")
    assert (state(task), output(task)) == ("COMPLETED", ["TIDES"])
