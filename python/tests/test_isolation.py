"""One bad turn does not take its neighbours, or its worker."""

import signal
import sys
import time

import pytest

from support import AGENTS, KEYS, SHORT_LEASE, Process, command, said, state

REMOTE = ("--allow-worker", "key:fleet")
both_kinds = pytest.mark.parametrize("kind", ["function", "executor"])


@pytest.fixture
def local(serve):
    return lambda *flags, **env: serve("--worker", f"env {settings(env)} {command('unruly.py')}", *flags)


@pytest.fixture
def remote(processes, tmp_path):
    def start(server, **env):
        connected = server.log().count("a worker has connected")
        env = {"A2AD_URL": server.url, "A2AD_KEY": KEYS["fleet"]} | env
        processes.append(Process([sys.executable, AGENTS / "unruly.py"], tmp_path, env))
        server.wait_for_workers(connected + 1)
        return processes[-1]

    return start


def settings(env):
    return " ".join(f"{name}={value}" for name, value in env.items())


def pid(server):
    return int(said(server.send("pid")))


def start_blocking(server, process, file):
    task_id = server.start(f"block {file}")
    process.wait_for_log(f"blocking {file}")
    return task_id


@both_kinds
def test_an_exit_or_an_interrupt_fails_only_its_turn(local, tmp_path, kind):
    server = local(KIND=kind)
    before = pid(server)
    neighbour = server.start("hold go")
    for error in ("exit", "interrupt"):
        for where in ("turn", "gather", "wait_for", "task", "thread", "callback"):
            assert state(server.send(f"throw {error} {where}")) == "FAILED", (error, where)
    assert state(server.send("throw close turn")) == "FAILED"
    server.wait_for_log("SystemExit: 2(?s:.*)KeyboardInterrupt: 2")
    assert said(server.send("catch")) == "caught 2"
    assert said(server.send("forget")) == "went on"
    (tmp_path / "go").touch()
    server.wait_for_state(neighbour, "COMPLETED")
    assert pid(server) == before


def test_an_exit_or_an_interrupt_in_a_plain_function_fails_only_its_turn(local):
    server = local(KIND="plain")
    before = pid(server)
    assert state(server.send("throw exit")) == state(server.send("throw interrupt")) == "FAILED"
    assert pid(server) == before


def test_an_exit_in_an_executors_cancel_leaves_the_worker(local):
    server = local(KIND="executor")
    before = pid(server)
    task_id = server.start("hold never")
    server.wait_for_log("holding")
    server.cancel(task_id)
    server.wait_for_log("cancel raised SystemExit")
    assert pid(server) == before


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
def test_ctrl_c_still_ends_a_worker_whose_agent_has_taken_the_signal_over(serve, remote, is_busy):
    server = serve(*REMOTE)
    running = remote(server)
    server.send("take_signal")
    if is_busy:
        start_blocking(server, running, "never")
    running.signal(signal.SIGINT)
    assert running.wait() == 130


@both_kinds
def test_a_local_worker_whose_loop_a_canceled_turn_blocks_is_replaced_and_loses_no_new_turn(local, kind):
    server = local("--lease", "1m", KIND=kind)
    before = pid(server)
    blocker = start_blocking(server, server, "never")
    server.cancel(blocker)
    server.wait_for_log(f"task {blocker} has blocked the event loop(?s:.*)in block_until")
    assert pid(server) != before


def test_a_blocked_worker_is_avoided_and_its_turn_still_completes(serve, remote, tmp_path):
    server = serve(*REMOTE, "--lease", "1m")
    blocked = remote(server)
    blocker = start_blocking(server, blocked, "go")
    blocked.wait_for_log("has blocked the event loop")
    waiting = server.start("pid")
    other = remote(server)
    assert said(server.wait_for_state(waiting, "COMPLETED")) == str(other.process.pid)
    (tmp_path / "go").touch()
    assert said(server.wait_for_state(blocker, "COMPLETED")) == str(blocked.process.pid)
    assert "no more turns" not in blocked.log()


def test_a_turn_that_is_still_wanted_may_block_the_loop_for_any_time(serve, remote, tmp_path):
    server = serve(*REMOTE)
    running = remote(server, GIVE_UP="1")
    blocker = start_blocking(server, running, "go")
    running.wait_for_log("no more turns")
    (tmp_path / "go").touch()
    server.wait_for_state(blocker, "COMPLETED")
    server.wait_for_workers(2)
    assert pid(server) == running.process.pid


def test_the_neighbours_of_a_canceled_turn_finish_if_the_loop_comes_back(local, tmp_path):
    server = local()
    neighbour = server.start("hold go")
    server.wait_for_log("holding")
    server.cancel(start_blocking(server, server, "go"))
    server.wait_for_log("no more turns")
    (tmp_path / "go").touch()
    server.wait_for_state(neighbour, "COMPLETED")


def test_a_worker_that_stays_blocked_cuts_its_turns_short_and_exits(serve, remote):
    server = serve(*REMOTE)
    running = remote(server, GIVE_UP="2")
    neighbour = server.start("hold never")
    running.wait_for_log("holding")
    server.cancel(start_blocking(server, running, "never"))
    assert running.wait() == 1
    assert "worker was blocked" in said(server.wait_for_state(neighbour, "FAILED"))


def test_a_local_worker_shows_the_native_call_that_holds_the_interpreters_lock(local):
    server = local(*SHORT_LEASE)
    pid(server)
    server.start("hold_lock 6")
    server.wait_for_log(r"Timeout \((?s:.*)in hold_lock")


def test_a_native_call_within_the_lease_completes_and_is_logged(serve, remote):
    server = serve(*REMOTE)
    running = remote(server)
    assert state(server.send("hold_lock 2")) == "COMPLETED"
    running.wait_for_log("held the interpreter's lock")


@pytest.mark.parametrize(("how", "name"), [("thread", "poller"), ("pool", "asyncio_0")])
def test_a_lingering_thread_is_named_and_does_not_keep_a_drained_worker_alive(serve, remote, how, name):
    server = serve(*REMOTE)
    running = remote(server)
    server.send(f"linger {how}")
    running.signal(signal.SIGTERM)
    assert running.wait() == 0
    assert running.log().endswith(f"for these threads: {name}\natexit ran")


def test_an_exit_handler_that_hangs_does_not_keep_a_drained_worker_alive(serve, remote):
    server = serve(*REMOTE)
    running = remote(server, EXIT="1")
    server.send("linger atexit")
    running.signal(signal.SIGTERM)
    assert running.wait() == 1
    assert "in block_until" in running.log()


def test_a_program_may_go_on_after_run_has_returned(serve, remote, tmp_path):
    server = serve(*REMOTE)
    running = remote(server, AFTERWARDS="go")
    server.send("linger thread")
    running.signal(signal.SIGTERM)
    running.wait_for_log("blocking go")
    # This outlasts the time that the threads get.
    time.sleep(1)
    assert running.process.poll() is None
    (tmp_path / "go").touch()
    assert running.wait() == 0


@pytest.mark.parametrize("kind", ["plain", "stepping"])
def test_slots_bound_the_threads_of_canceled_turns_and_no_turn_is_lost(serve, remote, tmp_path, kind):
    server = serve(*REMOTE)
    running = remote(server, KIND=kind, SLOTS="2")
    for number in range(3):
        server.cancel(start_blocking(server, running, f"go{number}"))
    for _ in range(97):
        server.cancel(server.start("block go0"))
    assert running.log().count("blocking") <= 4
    waiting = server.start("pid")
    for number in range(3):
        (tmp_path / f"go{number}").touch()
    assert said(server.wait_for_state(waiting, "COMPLETED")) == str(running.process.pid)


def test_a_local_worker_whose_threads_never_end_runs_the_turn_that_it_has_and_is_replaced(local):
    server = local(KIND="plain", SLOTS="1")
    before = pid(server)
    for number in range(2):
        server.cancel(start_blocking(server, server, f"never{number}"))
    assert pid(server) == before
    assert pid(server) != before


def test_a_remote_worker_whose_threads_never_end_exits_and_says_why(serve, remote):
    server = serve(*REMOTE)
    running = remote(server, KIND="plain", SLOTS="1", GIVE_UP="1")
    for number in range(2):
        server.cancel(start_blocking(server, running, f"never{number}"))
    assert pid(server) == running.process.pid
    assert running.wait() == 1
    assert "threads of stopped turns do not end" in running.log()
