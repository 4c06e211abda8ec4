"""One bad turn does not take its neighbours, or its worker."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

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
    server = local("--lease", "1m", KIND=kind, GIVE_UP="1")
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


def outlast_giving_up():
    """Nothing shows that a worker has let a deadline pass, so this waits for several times the shortened one."""
    time.sleep(2.5)


def test_a_wanted_turn_may_block_the_loop_for_any_time_and_keeps_its_worker(local, tmp_path):
    server = local(*SHORT_LEASE, GIVE_UP="0.5", GIVE_UP_TURNS="0.5")
    before = pid(server)
    blocker = start_blocking(server, server, "go")
    server.wait_for_log("has blocked the event loop")
    outlast_giving_up()
    (tmp_path / "go").touch()
    server.wait_for_state(blocker, "COMPLETED")
    assert pid(server) == before


@pytest.mark.parametrize("has_neighbour", [False, True], ids=["alone", "neighbour"])
def test_a_canceled_turn_whose_blocking_call_returns_costs_no_worker_and_no_turn(local, tmp_path, has_neighbour):
    server = local(GIVE_UP="0.5" if has_neighbour else "60")
    before = pid(server)
    neighbours = [server.start("hold go")] if has_neighbour else []
    if has_neighbour:
        server.wait_for_log("holding")
    server.cancel(start_blocking(server, server, "go"))
    server.wait_for_log("has blocked the event loop")
    outlast_giving_up()
    (tmp_path / "go").touch()
    for neighbour in neighbours:
        server.wait_for_state(neighbour, "COMPLETED")
    assert pid(server) == before


def test_a_local_worker_that_stays_blocked_is_replaced_in_the_end_despite_its_other_turns(local):
    server = local(GIVE_UP_TURNS="1")
    before = pid(server)
    neighbour = server.start("hold never")
    server.wait_for_log("holding")
    server.cancel(start_blocking(server, server, "never"))
    server.wait_for_log("a stopped turn has blocked its event loop")
    server.wait_for_state(neighbour, "FAILED")
    assert pid(server) != before


def test_a_blocked_remote_worker_never_ends_its_process(serve, remote, tmp_path):
    server = serve(*REMOTE)
    running = remote(server, GIVE_UP="0.5")
    server.cancel(start_blocking(server, running, "go"))
    running.wait_for_log("has blocked the event loop")
    outlast_giving_up()
    (tmp_path / "go").touch()
    assert pid(server) == running.process.pid


def test_the_programs_own_signal_handler_may_still_exit(serve, remote):
    running = remote(serve(*REMOTE), EXIT_ON_HUP="1")
    running.signal(signal.SIGHUP)
    assert running.wait() == 7


def test_a_native_call_within_the_lease_completes_and_is_logged(serve, remote):
    server = serve(*REMOTE)
    running = remote(server)
    assert state(server.send("hold_lock 2")) == "COMPLETED"
    running.wait_for_log("held the interpreter's lock")


@pytest.mark.parametrize("how", ["thread", "pool", "atexit"])
def test_a_drained_local_worker_that_lingers_is_replaced_and_ended(local, how):
    server = local(*SHORT_LEASE)
    before = pid(server)
    server.send(f"linger {how}")
    os.kill(before, signal.SIGTERM)
    server.wait_for_log("the worker that was draining was stopped")
    assert pid(server) != before


def test_a_refused_local_worker_exits_despite_a_lingering_thread(serve, processes, tmp_path):
    env = {"A2AD_URL": serve(*REMOTE).url, "A2AD_KEY": "wrong", "A2AD_LOCAL_WORKER": "1", "GIVE_UP": "1", "LINGER": "1"}
    running = Process([sys.executable, AGENTS / "unruly.py"], tmp_path, env)
    processes.append(running)
    running.wait_for_log("exiting to be replaced, since .* refused this worker")
    assert running.wait() == 1


@pytest.mark.parametrize("how", ["thread", "pool"])
def test_a_drained_remote_worker_lets_its_threads_finish(serve, remote, tmp_path, how):
    server = serve(*REMOTE)
    running = remote(server, GIVE_UP="0.5")
    server.send(f"linger {how}")
    running.signal(signal.SIGTERM)
    server.wait_for_log("a worker has drained")
    outlast_giving_up()
    assert running.process.poll() is None
    if how == "pool":
        assert "run has returned" not in running.log()
    (tmp_path / "go").touch()
    assert running.wait() == 0
    assert running.log().endswith("run has returned\natexit ran")


@pytest.mark.parametrize("kind", ["plain", "stepping"])
def test_slots_bound_the_threads_of_canceled_turns_and_no_turn_is_lost(serve, remote, tmp_path, kind):
    server = serve(*REMOTE)
    running = remote(server, KIND=kind, SLOTS="2")
    for number in range(3):
        server.cancel(start_blocking(server, running, f"go{number}"))
    with ThreadPoolExecutor(20) as clients:
        list(clients.map(lambda _: server.cancel(server.start("block go0")), range(97)))
    assert running.log().count("blocking") <= 4
    waiting = server.start("pid")
    for number in range(3):
        (tmp_path / f"go{number}").touch()
    assert said(server.wait_for_state(waiting, "COMPLETED")) == str(running.process.pid)


def test_threads_that_never_end_only_delay_new_turns_and_are_logged(local):
    server = local(KIND="plain", SLOTS="1", ROOM="0.2")
    before = pid(server)
    for number in range(2):
        server.cancel(start_blocking(server, server, f"never{number}"))
    assert pid(server) == pid(server) == before
    server.wait_for_log("threads of stopped turns do not end")
