"""`a2ad.testing`, which runs an agent without a server."""

import asyncio
import contextlib
import inspect
import time

import a2ad
import pytest
from a2ad._names import take_name
from a2ad.testing import send


async def book(turn):
    turn.memory["turns"] = turn.memory.get("turns", 0) + 1
    if turn.task is None:
        return turn.ask("Which day?")
    await turn.write("Booked ")
    await turn.write(await turn.step("book", str.title, turn.text))


def test_a_follow_up_continues_the_task_and_a_later_message_the_conversation():
    asked = send(book, "a room")
    assert (asked.state, asked.text) == ("TASK_STATE_INPUT_REQUIRED", "Which day?")
    booked = send(book, "monday", after=asked)
    assert (booked.state, booked.text, booked.steps) == ("TASK_STATE_COMPLETED", "Booked Monday", {"book": "Monday"})
    assert booked.task["id"] == asked.task["id"]
    assert booked.task["artifacts"][0]["parts"] == [{"text": "Booked Monday"}]
    later = send(lambda turn: turn.context()[0]["id"], "which?", after=booked)
    assert (later.text, later.task, later.memory) == (booked.task["id"], None, {"turns": 2})


def test_given_steps_make_a_rerun():
    assert send(book, "monday", steps={"book": "Friday"}).text == "Booked Friday"
    assert send(book, "monday", steps={"book": "Friday"}, after=send(book, "a room")).text == "Booked Friday"


def test_a_plain_function_reads_its_history():
    recall = send(lambda turn: turn.history(2)[0]["parts"][0]["text"], "monday", after=send(book, "a room"))
    assert recall.text == "Which day?"


def test_a_step_that_raised_and_was_retried_is_not_called_in_a_rerun():
    cards = [{}, {"id": 7}]

    def pay(turn):
        for _ in range(2):
            with contextlib.suppress(KeyError):
                return str(turn.step("charge", lambda: cards.pop(0)["id"]))

    first = send(pay, "pay")
    assert first.text == send(pay, "pay", steps=first.steps).text == "7"


def test_what_the_agent_raises_is_raised_in_the_test():
    with pytest.raises(ZeroDivisionError):
        send(lambda turn: 1 / 0, "hi")


def test_an_executor_can_be_tested_too():
    from agents.executor import Executor

    assert send(Executor(), "that", after=send(Executor(), "ask")).text == "that!"
    assert send(Executor(), "resume", after=send(Executor(), "ask")).text == '[true, "Which?", "ask"]'


def test_a_generator_is_refused_with_advice():
    async def tokens(turn):
        yield "a"

    with pytest.raises(TypeError, match=r"turn\.write"):
        send(tokens, "hi")


def test_repeating_a_name_takes_linear_time():
    taken, began = {}, time.process_time()
    names = [take_name(name, taken) for name in ["a#3"] + ["a"] * 20_000]
    assert time.process_time() - began < 2
    assert names[:4] + names[-1:] == ["a#3", "a", "a#2", "a#4", "a#20001"]


def test_a_step_that_raised_has_no_key_among_the_results():
    def divide(turn):
        for divisor in (0, 1, 0, 2, 0, 0, 3):
            with contextlib.suppress(ZeroDivisionError):
                turn.step("a", divmod, 6, divisor)

    assert send(divide, "hi").steps == {"a": (6, 0), "a#2": (3, 0), "a#3": (2, 0)}


def test_a_forgotten_return_raises_unless_another_outcome_is_returned():
    def forget(turn):
        turn.ask("Which day?")
        return turn.text or None

    assert send(forget, "other").text == "other"
    with pytest.raises(RuntimeError, match="returned None"):
        send(forget, "")


def test_a_forgotten_await_raises():
    async def forget(turn):
        turn.step("charge", int)
        await turn.write("paid")

    with pytest.raises(RuntimeError, match=r"await turn\.step"):
        send(forget, "hi")


def test_calls_may_be_gathered_put_in_tasks_or_canceled():
    tasks = []

    async def scatter(turn):
        await asyncio.gather(turn.write("a"), turn.write("b"))
        await asyncio.create_task(turn.write("c"))
        asyncio.create_task(turn.write("never")).cancel()
        tasks.append(asyncio.create_task(turn.write("d")))

    assert send(scatter, "hi").text == "abcd"


def test_a_step_refuses_the_result_of_a_call():
    charge = asyncio.sleep(0)

    async def pay(turn):
        await turn.step("charge", charge)

    for agent in (pay, lambda turn: turn.step("charge", 7)):
        with pytest.raises(TypeError, match="needs a function"):
            send(agent, "hi")
    assert inspect.getcoroutinestate(charge) == inspect.CORO_CLOSED


def test_data_and_files_can_be_sent_and_artifacts_found_by_name():
    parts = [{"data": {"size": 2}}, {"filename": "a.txt", "mediaType": "text/plain", "raw": "aGk="}]
    first = send(lambda turn: turn.add_data([turn.data, turn.files[0].content.decode()]), {"parts": parts})
    (artifact,) = first.task["artifacts"]
    assert artifact["parts"] == [{"data": [[{"size": 2}], "hi"]}]
    found = send(
        lambda turn: turn.reply(data=turn.artifacts_named("data") + turn.artifacts_named("x")), "", after=first
    )
    assert found.message["parts"] == [{"data": [[first.task["id"], artifact]]}]


def sleeper(clock, longest=86400):
    def sleep(turn):
        deadline = turn.state.setdefault("deadline", clock(turn) + 86400)
        if clock(turn) < deadline:
            return turn.wait(seconds=min(deadline - clock(turn), longest))
        return str(turn.wakes)

    return sleep


def test_skipped_timers_move_the_turns_clock_for_the_whole_conversation():
    assert send(sleeper(lambda turn: turn.now(), 3600), "hi").text == "24"
    slept = send(sleeper(lambda turn: turn.now()), "hi")
    assert slept.text == "1"
    ahead = send(lambda turn: str(turn.now() - time.time()), "hi", after=slept)
    assert float(ahead.text) == pytest.approx(86400, abs=60)


def test_a_deadline_on_the_real_clock_fails_with_advice(monkeypatch):
    monkeypatch.setattr("a2ad._test_server._MAX_WAKES", 100)
    with pytest.raises(RuntimeError, match=r"the same moment.*turn\.now\(\)"):
        send(sleeper(lambda turn: time.time()), "hi")
    with pytest.raises(RuntimeError, match=r"woken 100 times.*turn\.now\(\)"):
        send(sleeper(lambda turn: time.time(), 3600), "hi")


def test_a_write_may_be_as_large_as_on_the_server():
    assert len(send(lambda turn: turn.write("x" * (5 << 20)), "hi").text) == 5 << 20
    with pytest.raises(ValueError, match="the server takes 16777216"):
        send(lambda turn: turn.write("x" * (16 << 20)), "hi")


@pytest.mark.parametrize(
    ("options", "runs"),
    [({"crash_after": "charge"}, 3), ({"crash_after": 3}, 2), ({"crash_after_every_step": True}, 4)],
)
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_crash_after_a_step_repeats_only_what_is_outside_steps(options, runs, is_plain):
    calls = []
    steps = [("charge", "red"), ("charge", "blue"), ("ship", "box")]

    def plain(turn):
        calls.append("top")
        for name, what in steps:
            turn.step(name, calls.append, what)
        return str(turn.attempt)

    async def coroutine(turn):
        calls.append("top")
        for name, what in steps:
            await turn.step(name, calls.append, what)
        return str(turn.attempt)

    result = send(plain if is_plain else coroutine, "hi", **options)
    assert (result.text, list(result.steps)) == (str(runs), ["charge", "charge#2", "ship"])
    assert sorted(calls) == ["blue", "box", "red"] + ["top"] * runs


def test_a_crash_that_never_comes_is_an_error():
    with pytest.raises(RuntimeError, match="no such step"):
        send(lambda turn: turn.step("charge", str), "hi", crash_after="chrage")


def test_a_step_in_doubt_is_raised_in_the_test():
    with pytest.raises(RuntimeError, match="cannot be told from step 1"):
        send(lambda turn: turn.step("charge", str, turn.attempt), "hi", crash_after=1)


def test_pauses_are_skipped_and_any_limit_is_accepted():
    def flaky():
        return 1 / (a2ad.current_step().attempt // 4)

    def agent(turn):
        turn.step(a2ad.Step("model", attempts=4, backoff=3600, max_backoff=3600, limit="any"), flaky)
        return str(turn.now() - time.time())

    assert 2 * 3600 <= float(send(agent, "hi").text) <= 4 * 3600
