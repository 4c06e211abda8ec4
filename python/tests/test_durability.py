"""Steps and memory."""

import os
import signal

from support import command, output, text, wait_for


def effects(folder):
    return (folder / "effects").read_text().split()


def test_steps_are_not_repeated_after_the_worker_is_killed(serve, tmp_path):
    server = serve("--worker", command())
    first = int(text(server.send("pid")))
    task_id = server.start("order go")
    wait_for(lambda: output(server.task(task_id)))
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: output(server.task(task_id)) == ["attempt 2"])
    (tmp_path / "go").touch()
    task = server.wait_for_state(task_id, "COMPLETED")
    second = int(text(server.send("pid")))
    assert effects(tmp_path) == ["charge", "tip", "ship"]
    assert [result["pid"] for result in task["artifacts"][1]["parts"][0]["data"]] == [first, first, second]
    assert output(task)[0] == f"attempt 2 by {second}"


def test_each_turn_has_its_own_steps_and_output_even_across_a_killed_server(serve, tmp_path):
    flags = ("--worker", command())
    server = serve(*flags)
    task_id = server.send("order . ask", messageId="same")["id"]
    server.start("order go", taskId=task_id, messageId="same")
    wait_for(lambda: len(output(server.task(task_id))) == 3)
    server.kill()
    server = serve(*flags)
    # The first worker outlives its server by a moment, in which it must not be released to ship.
    server.wait_for_log("holding go")
    (tmp_path / "go").touch()
    task = server.wait_for_state(task_id, "COMPLETED")
    assert effects(tmp_path) == ["charge", "tip", "ship"] * 2
    assert [written[:9] for written in output(task)] == ["attempt 1", "", "attempt 2", ""]


def test_on_abandon_gets_the_steps_of_a_task_that_was_canceled_while_it_waited(server):
    task_id = server.send("order . ask")["id"]
    server.cancel(task_id)
    server.wait_for_log(f"abandoned {task_id} charge charge#2 ship")


def test_memory_outlives_a_killed_server_and_belongs_to_one_caller_and_context(serve):
    server = serve("--worker", command())
    assert [text(server.send("count", contextId="c")) for _ in range(2)] == ["1", "2"]
    server.kill()
    server = serve("--worker", command())
    assert text(server.send("count", contextId="c")) == "3"
    assert text(server.send("count", contextId="d")) == "1"
    assert text(server.send("count", contextId="c", caller="bob")) == "1"


def test_of_parallel_turns_one_that_would_undo_a_count_fails_and_one_that_left_it_alone_does_not(serve, tmp_path):
    server = serve("--worker", command(), "--overlap", "parallel")
    writer, bystander = server.start("count go", contextId="c"), server.start("hold later", contextId="c")
    assert [text(server.send("count", contextId="c")) for _ in range(3)] == ["1", "2", "3"]
    (tmp_path / "go").touch()
    server.wait_for_state(writer, "FAILED")
    assert text(server.send("count", contextId="c")) == "4"
    (tmp_path / "later").touch()
    server.wait_for_state(bystander, "COMPLETED")
    assert text(server.send("count", contextId="c")) == "5"
