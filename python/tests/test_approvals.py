"""A question's deadline, approvers and schema. Most tests run both on the server and in `a2ad.testing`."""

import re
import sys
from datetime import timedelta

import pytest
from a2ad._test_server import _Turn
from a2ad.testing import Question, expire, send

from support import output, said, state


@pytest.fixture
def desk(host):
    return host("approver.py")


def test_a_deadline_wakes_the_task_with_its_message_steps_and_state(desk):
    task = desk.expire(desk.expire(desk.send("remind")))
    assert (state(task), said(task)) == ("INPUT_REQUIRED", "Refund?")
    assert output(desk.send("yes", answering=task)) == [
        "remind None 0 quote 1 turn 1",
        "remind timeout 1 quote 1 turn 2",
        "remind timeout 2 quote 1 turn 3",
        "yes None 0 quote 4 turn 4",
    ]


def test_an_earlier_answer_does_not_pass_for_one_to_an_expired_question(desk):
    asked_again = desk.send("yes", answering=desk.send("twice"))
    assert said(desk.expire(asked_again)) == "timeout yes None"


def test_a_childs_question_expires_while_its_parent_waits(desk):
    assert said(desk.send("ignore")) == "Refund? timeout None"


def test_only_an_approver_answers_and_the_task_stays_its_callers(desk):
    task = desk.send("approve key:bob", caller="alice")
    assert desk.refuses("yes", answering=task, caller="alice")
    assert desk.refuses("yes", answering=task, caller="fleet")
    assert said(desk.send("no", answering=task, caller="bob")) == "key:bob said no for key:alice"


def test_a_star_names_every_caller_of_a_scheme(desk):
    task = desk.send("approve key:*", caller="alice")
    assert desk.refuses("yes", answering=task, caller="alice")
    assert said(desk.send("yes", answering=task, caller="bob")) == "key:bob said yes for key:alice"


@pytest.mark.parametrize("kind", ["dict", "model"])
def test_an_answer_that_does_not_fit_the_schema_leaves_the_question_open(desk, kind):
    task = desk.send(f"form {kind}")
    assert desk.refuses("forty", answering=task)
    assert desk.refuses("here", {"data": {"amount": "forty"}}, answering=task)
    assert said(desk.send("here", {"data": {"amount": 40}}, answering=task)) == "refunded 40"


def test_a_question_shows_its_schema_and_a_text_that_fits_becomes_data(desk):
    task = desk.send("form dict")
    shown = task["status"]["message"]["parts"][-1]
    assert (shown["mediaType"], shown["data"]["required"]) == ("application/schema+json", ["amount"])
    assert said(desk.send('{"amount": 40}', answering=task)) == "refunded 40"


def test_a_parent_cannot_answer_for_its_childs_approvers(desk):
    assert said(desk.send("usurp")) == "Refund?"


def test_an_answer_that_names_another_question_is_refused():
    def agent(turn):
        return turn.ask("Sure?")

    first = send(agent, "hi")
    answer = {"parts": [{"text": "yes"}], "metadata": {"a2ad/answers": first.message["messageId"]}}
    second = send(agent, answer, after=first)
    with pytest.raises(ValueError, match="not the open one"):
        send(agent, answer, after=second)


@pytest.mark.parametrize(
    ("terms", "error", "words"),
    [
        ({"approvers": "key:bob"}, TypeError, "write approvers=['key:bob']"),
        ({"approvers": []}, ValueError, "nobody could answer"),
        ({"approvers": [None]}, TypeError, "an approver is a caller's name"),
        ({"approvers": ["bob"]}, ValueError, "must start with its scheme, as in key:bob"),
        ({"approvers": 7}, TypeError, "a list of callers"),
        ({"timeout": -1}, ValueError, "the timeout is -1 seconds"),
        ({"timeout": timedelta(seconds=-1)}, ValueError, "the timeout is -1.0 seconds"),
        ({"timeout": float("nan")}, ValueError, "the timeout is nan seconds"),
        ({"timeout": float("inf")}, ValueError, "None for no deadline"),
        ({"timeout": "1d"}, TypeError, "seconds or a timedelta"),
        ({"timeout": True}, TypeError, "seconds or a timedelta"),
        ({"schema": "{}"}, TypeError, "a JSON Schema as a dict"),
        ({"schema": {"enum": {1}}}, TypeError, "schema['enum'] has the type set"),
    ],
)
def test_bad_terms_raise_at_the_call(terms, error, words):
    def agent(turn):
        with pytest.raises(error, match=re.escape(words)):
            turn.ask("Refund?", **terms)

    assert send(agent, "hi").state == "TASK_STATE_COMPLETED"


def test_terms_are_not_sent_to_a_server_that_would_ignore_them(monkeypatch):
    monkeypatch.setattr(_Turn, "has_steps", False)
    assert send(lambda turn: turn.ask("Refund?"), "hi").text == "Refund?"
    with pytest.raises(RuntimeError, match="too old"):
        send(lambda turn: turn.ask("Refund?", approvers=["key:bob"]), "hi")


def test_a_result_shows_the_terms_and_expiry_moves_the_clock():
    def agent(turn):
        began = turn.state.setdefault("began", turn.now())
        if turn.woken_by:
            return f"{(turn.now() - began) / 3600:.0f} hours"
        return turn.ask("Refund?", timeout=timedelta(days=1), approvers={"key:bob"}, schema={})

    asked = send(agent, "hi")
    assert asked.question == Question(timeout=86400, approvers=["key:bob"], schema={})
    expired = expire(agent, after=asked)
    assert (expired.text, expired.question) == ("24 hours", None)
    with pytest.raises(ValueError, match="no question can expire"):
        expire(agent, after=expired)


def test_a_question_without_a_deadline_cannot_expire():
    def agent(turn):
        return turn.ask("Refund?")

    with pytest.raises(ValueError, match="has no deadline"):
        expire(agent, after=send(agent, "hi"))


def test_a_schema_is_never_left_unchecked(monkeypatch):
    def agent(turn):
        return turn.ask("How much?", schema={"type": "integer"})

    monkeypatch.setitem(sys.modules, "jsonschema", None)
    with pytest.raises(RuntimeError, match="pip install jsonschema"):
        send(agent, {"parts": [{"data": 40}]}, after=send(agent, "hi"))
