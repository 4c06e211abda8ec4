"""A value reads back as it was written, or is refused with its name."""

import enum
import re
import runpy
from collections import Counter, defaultdict, namedtuple

import pytest
from a2ad._checkpoint import Checkpoint
from a2ad._private_json import decode, encode
from a2ad.testing import send

from support import AGENTS, output, state, text

VALUES = runpy.run_path(str(AGENTS / "values.py"))
EMOJI = "\U0001f600"


class Colour(str, enum.Enum):
    RED = "red"


@pytest.fixture
def ask(host):
    return host("values.py").send


def message_of(answer):
    return answer["status"]["message"] if "status" in answer else answer


def test_steps_state_and_memory_read_back_exactly_after_a_wake(ask):
    assert message_of(ask("keep"))["parts"][0]["data"] == [repr(VALUES["awkward"]())] * 3


def test_a_key_that_is_a_number_counts_on(ask):
    assert [text(message_of(ask("count"))) for _ in range(3)] == ["{42: 1}", "{42: 2}", "{42: 3}"]


def test_a_change_of_order_alone_is_saved(ask):
    assert [text(message_of(ask("rotate"))) for _ in range(4)] == ["bca", "cab", "abc", "bca"]


def test_a_checkpoint_of_plain_json_is_read_and_written_as_it_is():
    saved = '{"state":{"a":[1],"b":{"1":2.5}},"steps":{"charge":{"id":18446744073709551615},"charge#2":null},"turn":1}'
    checkpoint = Checkpoint(saved)
    assert checkpoint.results([]) == {"charge": {"id": 2**64 - 1}, "charge#2": None}
    assert checkpoint.state() == {"a": [1], "b": {"1": 2.5}}
    assert checkpoint.updated(checkpoint.state(), 1) == ""
    assert checkpoint.updated({"a": 2}, 1) == saved.replace('[1],"b":{"1":2.5}', "2")
    assert list(checkpoint.results([("charge", "3")])) == ["charge", "charge#2", "charge#3"]
    assert Checkpoint(checkpoint.updated(None, 2)).results([]) == {}


def test_the_stored_forms_stay_as_they_are():
    value = {"b": {1: (2**64, float("inf"))}, "a": "\ud83d"}
    stored = {
        "b": {"a2ad/dict": [[1, {"a2ad/tuple": [{"a2ad/int": "0x10000000000000000"}, {"a2ad/float": "inf"}]}]]},
        "a": {"a2ad/str": "\\ud83d"},
    }
    assert encode(value, "value") == stored
    assert repr(decode(stored)) == repr(value)


@pytest.mark.parametrize("value", [Counter("a"), defaultdict(int), namedtuple("Point", "x")(1), Colour.RED, object()])
@pytest.mark.parametrize("place", ["memory", "state"])
def test_a_value_that_would_come_back_as_another_is_refused_by_name(place, value):
    def agent(turn):
        getattr(turn, place)["basket"] = [0, value]
        return turn.ask("More?")

    with pytest.raises(TypeError, match=re.escape(f"turn.{place}['basket'][1] has the type {type(value).__name__}")):
        send(agent, "hi")


def test_a_step_gives_its_first_run_the_plain_values_that_a_rerun_gets():
    def agent(turn):
        return repr(turn.step("look", lambda: [Counter("ba"), namedtuple("Point", "x")(1), {Colour.RED: Colour.RED}]))

    first = send(agent, "hi")
    assert first.text == send(agent, "hi", steps=first.steps).text == "[{'b': 1, 'a': 1}, (1,), {'red': 'red'}]"


def test_a_value_that_is_too_deep_or_holds_itself_is_refused():
    cycle = []
    cycle.append(cycle)
    for value in (cycle, VALUES["nested"](124)):
        with pytest.raises(ValueError, match=r"turn.memory\['a'\].* is nested too deeply"):
            send(lambda turn, value=value: turn.memory.update(a=value), "hi")
    for value in (cycle, VALUES["nested"](29)):
        with pytest.raises(ValueError, match="is nested beyond 28 levels"):
            send(lambda turn, value=value: turn.add_data(value), "hi")


@pytest.mark.parametrize("number", [1234567890123456789, 2**53 + 1, -(2**53) - 1, 2**64 - 1, 2**64, 10**23, 10**309])
@pytest.mark.parametrize(
    ("write", "field"),
    [
        (lambda turn, value: turn.add_data(value), "data"),
        (lambda turn, value: turn.progress(data=value), "data"),
        (lambda turn, value: turn.reply(data=value), "data"),
        (lambda turn, value: turn.ask("?", data=value), "data"),
        (lambda turn, value: turn.set_metadata(value), "metadata"),
        (lambda turn, value: turn.call("a", "b", {"parts": [{"data": value}]}), "message['parts'][0]['data']"),
        (lambda turn, value: turn.answer_child("a", {"parts": [{"text": ""}], "metadata": value}), "['metadata']"),
    ],
)
def test_an_integer_that_would_be_rounded_is_refused_by_name(write, field, number):
    with pytest.raises(ValueError, match=re.escape(f"{field}['orders'][1] is an integer") + ".*send a string"):
        send(lambda turn: write(turn, {"orders": [1, number]}), "hi")


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (float("nan"), "is nan.*send a string"),
        (float("-inf"), "is -inf.*send a string"),
        ({1: "a", "1": "b"}, "has two keys that both become '1'"),
        ({(1, 2): "a"}, "has a key of the type tuple"),
        ({1}, "has the type set"),
    ],
)
def test_data_that_json_cannot_hold_is_refused_by_name(value, problem):
    with pytest.raises((TypeError, ValueError), match=rf"data\['a'\] {problem}"):
        send(lambda turn: turn.add_data({"a": value}), "hi")


def test_a_tests_own_message_is_checked_as_a_clients_is():
    with pytest.raises(ValueError, match="send a string"):
        send(print, {"parts": [{"data": 2**53 + 1}]})
    with pytest.raises(ValueError, match="send a string"):
        send(print, "hi", metadata={"order": 2**53 + 1})


def test_numbers_that_read_back_the_same_pass_and_keys_arrive_sorted(ask):
    data = {"a": [2**53, 2**60, 10**19, -(2**63)], "b": 0.1, "c": 1e300, "d": True, "e": "1234567890123456789"}
    assert ask("echo", {"data": dict(reversed(data.items()))})["parts"][0]["data"] == {
        "seen": repr(data),
        "again": data,
    }
    assert ask("echo", {"data": 10**20})["parts"][0]["data"]["again"] == 10**20


def test_halves_of_an_emoji_are_joined_and_a_lone_one_is_replaced(ask):
    task = ask("halves")
    mended = f"{EMOJI}\ufffd"
    assert (state(task), text(message_of(task))) == ("INPUT_REQUIRED", mended * 2)
    assert output(task)[0] == f"{EMOJI}a\ufffdb\ufffd\ufffd"
    assert text(task["history"][1]) == task["metadata"][mended] == mended
    _, data, file = task["artifacts"]
    assert (data["name"], data["parts"], file["parts"][0]["filename"]) == (mended, [{"data": [mended]}], mended)


@pytest.mark.parametrize("outcome", ["unavailable", "cut_short"])
def test_a_reason_may_hold_half_an_emoji(outcome):
    with pytest.raises(RuntimeError, match=f"{outcome}: busy \ufffd"):
        send(lambda turn: getattr(turn, outcome)("busy \ud83d"), "hi")


def test_a_name_need_not_be_fit_for_an_id(ask):
    artifacts = ask("names")["artifacts"]
    assert [artifact["name"] for artifact in artifacts] == [name for name in VALUES["NAMES"] for _ in range(2)]
    assert [artifact["parts"][0]["filename"] for artifact in artifacts[::2]] == VALUES["NAMES"]


def test_each_turn_starts_from_the_context_of_run(ask):
    assert [text(message_of(ask("context"))) for _ in range(2)] == ["north 2.67"] * 2
