"""Turns that meet in one conversation: their order, and what becomes of its memory."""

import json
from concurrent.futures import ThreadPoolExecutor

import a2ad
import pytest

from hosts import OnServer
from support import said, state, text, wait_for


class Talk:
    """One context of an agent in `talker.py`, on a fresh server."""

    def __init__(self, server, folder):
        self.server = server
        self._folder = folder

    def start(self, words):
        return self.server.start(words, contextId="c")

    def has_begun(self, name):
        return (self._folder / f"{name}.began").exists()

    def begin(self, pool, words):
        """Returns the future answer to a message, once its turn has begun."""
        answer = pool.submit(self.server.send, words, contextId="c")
        wait_for(lambda: self.has_begun(words.split()[-1]))
        return answer

    def release(self, *names):
        for name in names:
            (self._folder / name).touch()


@pytest.fixture
def talk(serve, tmp_path):
    return lambda agent, overlap="": Talk(
        OnServer(serve, tmp_path, "talker.py", agent, overlap=overlap).server, tmp_path
    )


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(6)
    yield pool
    # A request that a failed test has left behind ends with its server.
    pool.shutdown(wait=False)


def reply(answer):
    return said(answer) if "status" in answer else text(answer)


def test_six_messages_at_once_get_six_numbers(talk, pool):
    server = talk("count").server
    answers = pool.map(lambda _: server.send("hi", contextId="c"), range(6))
    assert sorted(map(reply, answers)) == [f"That is message {number}." for number in range(1, 7)]


def test_follow_ups_to_an_agent_without_memory_run_side_by_side(talk, pool):
    chat = talk("forgetful")
    answers = [chat.begin(pool, name) for name in "ab"]
    chat.release("a", "b")
    assert [reply(answer.result()) for answer in answers] == ["a", "b"]


def test_a_use_of_memory_that_the_search_missed_orders_later_turns(talk, pool):
    chat = talk("hidden")
    chat.release("a")
    assert reply(chat.server.send("a", contextId="c")) == "1"
    second = chat.begin(pool, "b")
    third = chat.start("c")
    assert state(chat.server.task(third)) == "SUBMITTED"
    chat.release("c", "b")
    assert [reply(second.result()), said(chat.server.wait_for_state(third, "COMPLETED"))] == ["2", "3"]


def test_a_worker_declares_that_turns_queue(talk, pool):
    chat = talk("forgetful", "queue")
    first = chat.begin(pool, "a")
    second = chat.start("b")
    chat.release("b", "elsewhere")
    assert reply(chat.server.send("elsewhere", contextId="d")) == "elsewhere"
    assert (state(chat.server.task(second)), chat.has_begun("b")) == ("SUBMITTED", False)
    chat.release("a")
    assert [reply(first.result()), said(chat.server.wait_for_state(second, "COMPLETED"))] == ["a", "b"]


def test_a_worker_declares_that_a_message_interrupts(talk, pool):
    chat = talk("forgetful", "interrupt")
    first = chat.begin(pool, "a")
    chat.release("b")
    assert reply(chat.server.send("b", contextId="c")) == "b"
    assert state(first.result()) == "CANCELED"


def test_a_worker_declares_that_a_message_is_rejected(talk, pool):
    chat = talk("forgetful", "reject")
    first = chat.begin(pool, "a")
    chat.release("b")
    refusal = chat.server.send("b", contextId="c")
    assert "code" in refusal
    assert not chat.has_begun("b")
    chat.release("a")
    assert first.result()["id"] in json.dumps(refusal)
    assert reply(chat.server.send("b", contextId="c")) == "b"


@pytest.mark.parametrize(("action", "memory"), [("set", {"a": True, "b": True}), ("append", {"notes": ["b", "a"]})])
def test_parallel_turns_both_keep_their_changes(talk, pool, action, memory):
    chat = talk("note", "parallel")
    answers = {name: chat.begin(pool, f"{action} {name}") for name in "ab"}
    for name in "ba":
        chat.release(name)
        assert reply(answers[name].result()) == name
    shown = chat.server.send("show", contextId="c")
    assert (shown["status"]["message"] if "status" in shown else shown)["parts"][0]["data"] == memory


def test_a_parent_and_its_child_share_a_context_and_its_memory(host):
    assert said(host("talker.py", "nest").send("2")) == "0 1"


def test_a_turn_fails_rather_than_overwrite_what_another_has_saved(host):
    assert said(host("talker.py", "clash").send("2")) == "TASK_STATE_FAILED"


def test_children_in_one_context_take_turns(host):
    assert said(host("talker.py", "crowd").send("go")) == "1 2 3"


def test_an_unknown_overlap_ends_the_worker_with_one_line():
    with pytest.raises(SystemExit, match=r"overlap must be .* but it is 'serial'"):
        a2ad.run(lambda turn: None, url="http://127.0.0.1:1", overlap="serial")
