"""The rules of steps. Each test that takes `host` runs on the server, with default settings, and in `a2ad.testing`."""

import os
import signal
import time

import pytest

from hosts import OnServer
from support import command, said, state, wait_for

WAYS = ["argument", "partial", "scalar", "default", "dict", "object", "passed", "method", "url"]


@pytest.fixture
def steps(host):
    return host("stepper.py")


@pytest.fixture
def effects(tmp_path):
    return lambda: (tmp_path / "effects").read_text().split()


def data(task):
    assert state(task) == "COMPLETED", said(task)
    return task["status"]["message"]["parts"][0]["data"]


def seen(task):
    """Returns what the first run and the wake have both seen."""
    first, again = data(task)
    assert first == again
    return first


def test_an_error_that_was_caught_is_raised_again_and_no_card_is_charged_twice(steps, effects):
    assert seen(steps.send("cards")) == [["red is declined", "red"], "paid by green", "paid by blue"]
    assert effects() == ["red", "green", "blue"]


def test_branches_keep_their_own_results_at_any_speed(steps, effects):
    assert {way: seen(steps.send(f"branches {way}")) for way in WAYS} == {way: ["a", "b"] for way in WAYS}
    assert effects() == ["b", "a"] * len(WAYS)


def test_calls_keep_their_own_results_when_their_order_changes(steps, effects):
    assert {way: seen(steps.send(f"reorder {way}")) for way in WAYS} == {way: {"a": "a", "b": "b"} for way in WAYS}
    assert effects() == ["a", "b"] * len(WAYS)


@pytest.mark.parametrize("way", ["stream", "stream-method", "stream-closure"])
def test_branches_whose_calls_differ_only_in_a_librarys_object_fail_the_task(steps, way):
    assert state(steps.send(f"branches {way}")) == "FAILED"
    steps.wait_for_log("step 'digest' was not run, .* StringIO.* key=")


def test_calls_that_one_branch_makes_with_a_librarys_objects_keep_their_order(steps, effects):
    assert seen(steps.send("in_order")) == "abcdee"
    assert sorted(effects()) == ["a", "b", "c", "d"]


def test_a_value_that_drifts_does_not_hide_the_one_that_tells_calls_apart(steps, effects):
    assert seen(steps.send("tallied")) == {"a": "a", "b": "b"}
    assert effects() == ["a", "b"]


def test_a_step_may_append_to_a_list_in_its_closure(steps, effects):
    assert seen(steps.send("appending")) == [1, 2, 3]
    assert effects() == ["1", "2", "3"]


@pytest.mark.parametrize("lifetime", ["turn", "process"])
def test_the_steps_of_an_object_that_changes_keep_their_order_and_do_not_wait(steps, effects, lifetime):
    steps.send("cards")
    began = time.monotonic()
    assert seen(steps.send(f"account {lifetime}")) == [0, 5, 10, 10]
    assert time.monotonic() - began < 3
    assert effects()[3:] == ["5", "5"]


def test_a_changed_argument_fails_the_task_without_a_second_call(steps, effects):
    assert state(steps.send("drifting")) == "FAILED"
    steps.wait_for_log("cannot be told from step 1 of an earlier run, which had other arguments")
    assert effects() == ["at0"]


def test_a_key_stands_for_the_arguments(steps, effects):
    assert seen(steps.send("drifting order-7")) == "at0"
    assert effects() == ["at0"]


def test_a_poll_needs_a_key_and_is_told_so(steps, effects):
    assert said(steps.send("poll")) == "gave up"
    steps.wait_for_log("step 'poll' .* key=turn.wakes")
    assert said(steps.send("poll keyed")) == "gave up"
    assert effects() == ["0", "0", "1", "2", "3"]


def test_only_the_errors_that_a_step_names_are_retried_and_under_one_key(steps, effects):
    assert seen(steps.send("retrying")) == [3, "down", "down", 2, "down"]
    tries = [effect.split(":") for effect in effects()]
    wanted = "heals1 heals2 heals3 stays1 stays2 stays3 other1 asked1 asked2 once1"
    assert " ".join(name + number for name, number, _ in tries) == wanted
    assert len({(name, key) for name, _, key in tries}) == len({key for _, _, key in tries}) == 5


@pytest.mark.parametrize(("seconds", "runs"), [(0.4, 1), (4.5, 2)])
def test_an_errors_delay_is_honoured_and_a_long_one_parks_the_turn(steps, effects, seconds, runs):
    assert data(steps.send(f"throttled {seconds}")) >= seconds
    assert effects().count("top") == runs
    assert len(effects()) == runs + 2


@pytest.mark.parametrize("kind", ["coroutine", "thread"])
def test_a_timeout_is_an_error_that_may_be_retried(steps, effects, kind):
    assert seen(steps.send(f"slow {kind}")) == ["in time", "step 'once' took longer than 0.3 s"]
    assert effects() == ["1", "2", "1"]


def test_a_new_try_finds_the_steps_inside_the_last(steps, effects):
    assert seen(steps.send("nested")) == "paid by green"
    assert effects() == ["green", "order", "order"]


def test_a_running_step_is_recorded_before_the_turn_ends_and_no_other_starts(steps, effects):
    assert said(steps.send("siblings")) == "paid0"
    assert effects() == ["red", "paid0"]


def test_the_outcome_of_a_thread_is_recorded_although_its_step_was_canceled(steps, effects):
    assert said(steps.send("impatient")) == "paid"
    assert effects() == ["paid"]


def test_a_result_comes_back_as_it_was(steps, effects):
    at = "datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo(key='Europe/Oslo'))"
    assert seen(steps.send("typed")) == f"Receipt(at={at}, lines=[Line(price=Decimal('1.10'))])"
    assert effects() == ["receipt"]


@pytest.mark.parametrize(("why", "advice"), [("unannotated", "as in `-> Receipt`"), ("large", "return less")])
def test_a_result_that_cannot_be_stored_is_an_error_and_its_call_is_not_repeated(steps, effects, why, advice):
    assert advice in seen(steps.send(f"unstorable {why}"))
    assert effects() == ["receipt"]


@pytest.mark.parametrize(("count", "size"), [(400, 10_000), (1000, 2000), (55, 300_000)])
def test_a_turn_may_have_many_steps_and_large_ones(steps, count, size):
    assert seen(steps.send(f"many {count} {size}")) is True


def test_a_plain_function_has_the_same_steps(host, effects):
    found = seen(host("stepper.py", "plain").send("go"))
    assert found == [2, True, "awaited", "paid by green", "paid by blue", "Declined", "TimeoutError"]
    assert sorted(effect.split(":")[0] for effect in effects()) == ["blue", "green", "inner", "inner", "red"]


def test_usage_counts_once_across_wakes(steps):
    assert seen(steps.send("billed")) == "billed"
    assert steps.usage() == {
        "large": {"input_tokens": 30, "output_tokens": 3},
        "small": {"input_tokens": 5, "output_tokens": 0},
    }


def test_a_retried_child_goes_on_from_its_failed_step(steps, effects):
    keys = ["order#7", "order#7#a2ad-retry-1", "order#7#a2ad-retry-2"]
    assert seen(steps.send("persistent fragile")) == [keys[-1], "shipped in try 3", keys]
    charged, *shipments = effects()
    assert (charged, len(shipments), len({each.split(":")[2] for each in shipments})) == ("green", 3, 1)


def test_a_retried_child_finds_the_steps_that_hold_its_tasks_id(steps, effects):
    assert seen(steps.send("persistent personal"))[1] == "attempt 2"
    assert [each.split(":")[0] for each in effects()] == ["named", "keyed", *["passed"] * 3, "a", "b", "ship", "ship"]


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_turn_goes_on_after_a_kill_and_repeats_only_the_call_that_was_under_way(serve, tmp_path, effects, victim):
    server = OnServer(serve, tmp_path, "stepper.py").server
    task_id = server.start("refund")
    server.wait_for_log("holding go")
    worker = int((tmp_path / "pid").read_text())
    if victim == "server":
        server.kill()
        server = OnServer(serve, tmp_path, "stepper.py").server
    else:
        os.kill(worker, signal.SIGKILL)
    wait_for(lambda: len(effects()) == 3)
    (tmp_path / "go").touch()
    assert said(server.wait_for_state(task_id, "COMPLETED")) == "attempt 2"
    refund, key, same_key = effects()
    assert (refund, key) == ("refund", same_key)


@pytest.mark.parametrize(("declared", "ending"), [("", "FAILED"), ("yes", "COMPLETED")])
def test_a_turn_without_steps_runs_again_only_if_it_is_declared_resumable(serve, tmp_path, declared, ending):
    server = serve("--worker", command(), env={"RESUMABLE": declared})
    worker = int(server.send("pid")["parts"][0]["text"])
    task_id = server.start("hold go")
    wait_for(lambda: server.task(task_id).get("artifacts"))
    os.kill(worker, signal.SIGKILL)
    (tmp_path / "go").touch()
    server.wait_for_state(task_id, ending)
