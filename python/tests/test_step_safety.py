"""No call is made twice, and none gets another's result. Tests with `payer` run on the server and in `a2ad.testing`."""

import re
import shlex
import sys

import pytest

from hosts import OnServer
from support import AGENTS, said, state


@pytest.fixture
def payer(host):
    return host("payer.py")


@pytest.fixture
def effects(tmp_path):
    return lambda: (tmp_path / "effects").read_text().split()


def seen(task):
    """Returns what the first run and the wake have both seen."""
    assert state(task) == "COMPLETED", said(task)
    first, again = task["status"]["message"]["parts"][0]["data"]
    assert first == again
    return first


def answer(task):
    assert state(task) == "COMPLETED", said(task)
    return said(task)


def test_a_call_about_another_invoice_never_gets_the_first_ones_receipt(payer, effects):
    ways = ["closure", "marked", "listed", "method", "frozen", "object", "row", "mapping", "namespace"]
    ways += ["global_method", "global_closure"]
    assert {way: state(payer.send(f"next_invoice {way}")) for way in ways} == dict.fromkeys(ways, "FAILED")
    payer.wait_for_log("cannot be told from step 1")
    assert effects() == ["alice"] * len(ways)


def test_an_unfinished_step_goes_on_although_an_earlier_one_had_changed_its_closure(payer, effects):
    seen(payer.send("cut_short"))
    paid, shipped, again = effects()
    assert (paid[:3], shipped) == ("pay", again)


def test_a_key_may_be_added_but_not_removed(payer, effects):
    assert seen(payer.send("rekeyed")) == "alice"
    assert state(payer.send("unkeyed")) == "FAILED"
    payer.wait_for_log("which had a key")
    assert effects() == ["alice", "alice"]


def test_a_retry_finds_the_steps_that_hold_an_earlier_tasks_id(payer, effects):
    assert answer(payer.send("persistent")) == "shipped"
    assert effects() == ["paid", "mailed"]


def test_an_equal_call_waits_for_the_thread_of_one_that_was_given_up(payer, effects):
    assert answer(payer.send("insistent")) == "alice"
    assert effects() == ["alice"]


def test_a_step_that_was_given_up_for_a_fallback_is_not_made_by_a_rerun(payer, effects):
    assert seen(payer.send("fallback 0.5")) == "second"
    assert state(payer.send("fallback 60")) == "FAILED"
    payer.wait_for_log("up and went on, and this run still waits")
    assert effects() == ["first", "second"] * 2


def test_a_thread_that_has_timed_out_keeps_its_place_under_a_limit(payer, effects):
    assert answer(payer.send("overdue")) == "TimeoutError TimeoutError"
    # In `a2ad.testing`, a limit holds nothing back.
    assert effects() == (["start", "end"] * 2 if isinstance(payer, OnServer) else ["start", "start", "end", "end"])


def test_a_long_pause_does_not_erase_the_agents_own_timeout(payer, effects):
    assert answer(payer.send("deadline")) == "expired"
    assert effects() == ["top"]


def test_a_long_pause_does_not_stop_work_outside_steps(payer, effects):
    assert answer(payer.send("sibling")) == "paid worked"
    assert effects() == ["top", "worked", "paid"]


def test_a_turn_whose_branches_all_pause_is_parked(payer, effects):
    assert answer(payer.send("all_pause")) == "paid paid paid"
    assert effects() == ["top", "top", "paid", "paid", "paid"]


def test_a_plain_function_that_pauses_is_parked(host, effects):
    assert answer(host("payer.py", "plain").send("go")) == "paid"
    assert effects() == ["top", "top", "paid"]


def test_a_replayed_error_keeps_its_response_and_the_errors_in_it(payer, effects):
    refused = "ConnectionRefusedError(111, 'refused')"
    response = ["HTTP Error 402: Pay", "Pay", "nsf", "funds", False]
    assert seen(payer.send("errors")) == [*response, refused, refused, "KeyError('host')"]
    assert effects() == ["replayed"]


def test_equal_calls_keep_to_their_branches_in_any_order(payer):
    assert len(set(seen(payer.send("references")))) == 2


def test_on_abandon_gets_the_keys_of_the_steps_that_were_cut_short(serve):
    server = serve("--worker", shlex.join([sys.executable, str(AGENTS / "payer.py")]))
    task_id = server.start("stuck")
    server.wait_for_log(r"shipping [\w-]{36}")
    key = re.search(r"shipping ([\w-]{36})", server.log())[1]
    server.cancel(task_id)
    server.wait_for_log(re.escape(f"abandoned {{'pay {task_id}': 'paid'}} [('ship', '{key}')]"))
