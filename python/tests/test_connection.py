"""Remote workers: who may connect, and what happens when either side goes away."""

import asyncio
import signal
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import a2ad
import pytest

from support import KEYS, LEASE_SECONDS, ROOT, SHORT_LEASE, Process, output, state, text, wait_for

REMOTE = ("--allow-worker", "key:fleet")


def replying_pid(server):
    """A message that has to queue becomes a task, so this asks until a worker replies directly."""
    return int(text(wait_for(lambda: "parts" in (reply := server.send("pid")) and reply)))


def test_a_turn_waits_until_a_worker_has_room(serve, worker, tmp_path):
    server = serve(*REMOTE)
    first, second = server.start("hold go"), server.start("hold go")
    assert state(server.task(first)) == "SUBMITTED"
    worker(server, SLOTS="1")
    wait_for(lambda: output(server.task(first)))
    assert state(server.task(second)) == "SUBMITTED"
    (tmp_path / "go").touch()
    server.wait_for_state(second, "COMPLETED")


def test_a_frozen_workers_turn_runs_elsewhere_and_its_late_output_is_refused(serve, worker, tmp_path):
    server = serve(*REMOTE, *SHORT_LEASE, "--max-attempts", "2")
    frozen = worker(server)
    task_id = server.start("hold go")
    frozen.wait_for_log("holding")
    frozen.signal(signal.SIGSTOP)
    other = worker(server)
    wait_for(lambda: output(server.task(task_id)) == ["attempt 2"])
    other.signal(signal.SIGTERM)
    (tmp_path / "go").touch()
    frozen.signal(signal.SIGCONT)
    assert other.wait() == 0
    assert replying_pid(server) == frozen.process.pid
    assert output(server.task(task_id)) == [f"attempt 2 by {other.process.pid}"]


def test_a_worker_stops_its_turns_and_reconnects_when_the_server_is_silent(serve, worker):
    server = serve(*REMOTE, *SHORT_LEASE)
    running = worker(server)
    server.start("hold never")
    running.wait_for_log("holding")
    server.signal(signal.SIGSTOP)
    running.wait_for_log(f"silent for {LEASE_SECONDS} s(?s:.*)stopped: disconnected")
    server.signal(signal.SIGCONT)
    server.wait_for_workers(2)
    assert replying_pid(server) == running.process.pid


def test_an_agent_is_slowed_while_the_server_reads_nothing(serve, worker, tmp_path):
    server = serve(*REMOTE, *SHORT_LEASE)
    running = worker(server)
    server.start("pour go")
    server.signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    running.wait_for_log("the server was silent")
    assert 1 < running.log().count("poured") < 100


def test_a_fast_agent_loses_nothing_and_holds_up_no_other_turn(serve, worker):
    server = serve(*REMOTE)
    worker(server)
    endless = server.start("flood 10000000 1")
    assert output(server.send("flood 3000 1000")) == ["x" * 3_000_000]
    assert state(server.cancel(endless)) == "CANCELED"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_a_worker_reconnects_to_a_restarted_server(serve, worker, ending):
    server = serve(*REMOTE)
    running = worker(server)
    server.signal(ending)
    server.wait()
    server = serve(*REMOTE, port=server.port)
    server.wait_for_workers(1)
    assert text(server.send("pid")) == str(running.process.pid)


@pytest.mark.parametrize(
    "answer",
    [
        ":status=404 content-type=text/plain",
        ":status=403",
        ":status=401",
        ":status=200 content-type=application/grpc grpc-status=12 grpc-message=404",
    ],
)
def test_a_worker_that_was_welcomed_outlasts_what_a_proxy_answers(serve, worker, processes, tmp_path, answer):
    server = serve(*REMOTE)
    running = worker(server)
    replying_pid(server)
    server.kill()
    proxy = Process([sys.executable, ROOT / "python/tests/lone_proxy.py", str(server.port), *answer.split()], tmp_path)
    processes.append(proxy)
    running.wait_for_log(r"trying again: (.*status: )?40[134]\b")
    proxy.kill()
    server = serve(*REMOTE, port=server.port)
    server.wait_for_workers(1)
    assert replying_pid(server) == running.process.pid


def test_a_worker_that_was_welcomed_still_exits_when_the_server_itself_refuses_it(serve, worker):
    server = serve(*REMOTE)
    running = worker(server)
    replying_pid(server)
    server.kill()
    serve("--allow-worker", "key:bob", port=server.port)
    assert running.wait() == 1
    assert "--allow-worker" in running.log()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_after_a_signal_a_worker_finishes_what_it_has_and_exits(serve, worker, tmp_path, number):
    server = serve(*REMOTE)
    leaving = worker(server)
    held = server.start("hold go")
    leaving.wait_for_log("holding")
    leaving.signal(number)
    wait_for(lambda: state(server.task(server.start("end silently"))) == "SUBMITTED")
    assert leaving.process.poll() is None
    (tmp_path / "go").touch()
    assert leaving.wait() == 0
    server.wait_for_state(held, "COMPLETED")


def test_a_second_signal_stops_a_worker_at_once(serve, worker):
    server = serve(*REMOTE)
    running = worker(server)
    server.start("hold never")
    running.wait_for_log("holding")
    running.signal(signal.SIGINT)
    running.wait_for_log("Ctrl-C again")
    running.signal(signal.SIGINT)
    assert running.wait() == 130


@pytest.mark.parametrize("seconds", [0, 0.3], ids=["at once", "later"])
def test_sigterm_ends_a_forked_child_and_still_drains_its_worker(serve, worker, seconds):
    server = serve(*REMOTE)
    running = worker(server)
    assert text(server.send(f"fork {seconds}")) == str(-signal.SIGTERM)
    running.signal(signal.SIGTERM)
    assert running.wait() == 0


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_processes_of_a_pool_do_not_become_workers_though_run_has_no_guard(serve, worker, method):
    server = serve(*REMOTE)
    worker(server)
    assert text(server.send(f"pool {method}")) == "49"
    assert server.log().count("a worker has connected") == 1


def test_a_call_that_is_too_deep_to_decode_fails_no_other_turn(server, tmp_path):
    held = server.start("hold go")
    assert state(server.send("nest 32")) == "FAILED"
    server.wait_for_log(r"message\[.parts.\]\[0\]\[.data.\].* is nested beyond 28 levels")
    (tmp_path / "go").touch()
    server.wait_for_state(held, "COMPLETED")


def test_a_remote_worker_logs_a_traceback_that_starts_in_the_agent(serve, worker):
    server = serve(*REMOTE)
    running = worker(server)
    task_id = server.send("crash raise")["id"]
    running.wait_for_log(f"{task_id}:\nTraceback.*\n.*scripted.py(?s:.*)KeyError")
    server.wait_for_log("KeyError")


def test_run_is_refused_inside_an_event_loop():
    async def main():
        a2ad.run(print)

    with pytest.raises(RuntimeError, match="outside any async function"):
        asyncio.run(main())


def test_sigterm_ends_a_worker_that_is_not_connected(serve, worker):
    server = serve(*REMOTE)
    running = worker(server)
    server.kill()
    running.wait_for_log("trying again")
    running.signal(signal.SIGTERM)
    assert running.wait() == 0


def test_sigterm_ends_an_idle_worker_whichever_thread_gets_it(serve, worker):
    server = serve(*REMOTE, "--lease", "1h")
    running = worker(server)
    server.send("signal_a_thread")
    assert running.wait() == 0


def test_a_rolling_deploy_fails_no_task(serve, worker):
    server = serve(*REMOTE)
    running, deployed = worker(server), threading.Event()

    def keep_calling():
        states = set()
        while not deployed.is_set():
            states.add(state(server.send("order .")))
        return states

    with ThreadPoolExecutor(4) as clients:
        calls = [clients.submit(keep_calling) for _ in range(4)]
        try:
            for _ in range(3):
                running.wait_for_log("holding")
                old, running = running, worker(server)
                old.signal(signal.SIGTERM)
                assert old.wait() == 0
        finally:
            deployed.set()
    assert [call.result() for call in calls] == [{"COMPLETED"}] * 4


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({"A2AD_KEY": "wrong"}, "check A2AD_KEY"),
        ({"A2AD_KEY": KEYS["bob"]}, "--allow-worker"),
        ({"A2AD_AGENT": "nobody"}, "refused this worker"),
    ],
    ids=["unknown key", "not allowed", "unknown agent"],
)
def test_a_refused_worker_exits_with_one_line(serve, worker, env, advice):
    refused = worker(serve(*REMOTE), connects=False, **env)
    assert refused.wait() == 1
    (line,) = refused.log().splitlines()
    assert advice in line


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"url": None}, "set A2AD_URL"),
        ({"url": "127.0.0.1:1"}, "must look like"),
        ({"url": "http://127.0.0.1:port"}, "must look like"),
        ({"key": "a\nb"}, "one line"),
        ({"slots": 0}, "at least 1"),
        ({"card": {"nmae": "x"}}, "not a valid AgentCard"),
        ({"tls_ca": "missing.pem"}, "cannot read missing.pem"),
    ],
)
def test_a_bad_setting_says_what_to_do(serve, monkeypatch, options, advice):
    monkeypatch.delenv("A2AD_URL", raising=False)
    with pytest.raises(SystemExit, match=advice):
        a2ad.run(print, **{"url": serve(*REMOTE).url} | options)


def test_loopback_is_never_reached_through_a_proxy(serve, worker):
    server = serve(*REMOTE)
    # The server is no proxy, so a worker that used it as one would not connect.
    worker(server, grpc_proxy=server.url, no_proxy="", no_grpc_proxy="")


@pytest.fixture
def certificates(tmp_path):
    def make(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        arguments = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem", *options]
        subprocess.run(arguments, cwd=tmp_path, check=True, capture_output=True)

    signed = ("-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE", "-addext")
    make("ca", "-addext", "keyUsage=keyCertSign")
    make("server", *signed, "subjectAltName=IP:127.0.0.1")
    make("worker", *signed, "subjectAltName=DNS:fleet.example")
    return ssl.create_default_context(cafile=tmp_path / "ca.pem")


def test_a_worker_connects_over_tls_only_to_a_server_that_it_trusts(serve, worker, certificates):
    server = serve(*REMOTE, "--tls-cert", "server.pem", "--tls-key", "server.key", tls=certificates)
    worker(server, connects=False).wait_for_log("trying again.*(?i:verif)")
    trusting = worker(server, A2AD_WORKER_TLS_CA="ca.pem")
    assert text(server.send("pid")) == str(trusting.process.pid)


def test_a_certificate_names_a_worker(serve, worker, certificates):
    tls = ("--tls-cert", "server.pem", "--tls-key", "server.key", "--tls-client-ca", "ca.pem")
    server = serve("--allow-worker", "cert:fleet.example", *tls, tls=certificates)
    anonymous = {"A2AD_KEY": "", "A2AD_WORKER_TLS_CA": "ca.pem"}
    assert worker(server, connects=False, **anonymous).wait() == 1
    named = worker(server, A2AD_WORKER_TLS_CERT="worker.pem", A2AD_WORKER_TLS_KEY="worker.key", **anonymous)
    assert text(server.send("pid")) == str(named.process.pid)
