"""Two replicas on PostgreSQL behind deploy/haproxy.cfg and deploy/haproxy-tcp.cfg."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
from a2a import types
from a2a.types.a2a_pb2_grpc import A2AServiceStub
from google.protobuf.json_format import MessageToDict, ParseDict

from support import ROOT
from support.processes import Process, free_port, wait_for
from support.rest import Refused, Rest, message, state, streamed_texts, texts

SEQUENCE = "urn:a2ad:extension:sequence:v1"
CHUNKS = 600


def over_sse(address, task_id, last):
    try:
        for number, event in Rest(f"http://{address}").events(
            "GET", f"/tasks/{task_id}:subscribe", headers={"Last-Event-ID": str(last)}
        ):
            yield int(number), event
    except Refused as refusal:
        if refusal.status != "UNAVAILABLE":
            raise
        raise ConnectionError from refusal
    except httpx.HTTPStatusError as error:
        # gRPC reports these two of the proxy's as UNAVAILABLE.
        if error.response.status_code not in (502, 503):
            raise
        raise ConnectionError from error
    except httpx.TransportError as error:
        raise ConnectionError from error


def over_grpc(address, task_id, last):
    metadata = [("a2a-extensions", SEQUENCE), ("last-event-id", str(last))]
    with grpc.insecure_channel(address) as channel:
        request = types.SubscribeToTaskRequest(id=task_id)
        try:
            for event in map(MessageToDict, A2AServiceStub(channel).SubscribeToTask(request, 60, metadata)):
                [body] = event.values()
                yield int(body["metadata"][SEQUENCE]), event
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            raise ConnectionError from error


class Follower:
    """Reads a task's events from its creation on, and resumes whenever the stream is cut."""

    def __init__(self, subscribe, address, task_id):
        self.subscribe = lambda: subscribe(address, task_id, self.last)
        self.last, self.events, self.cuts = 1, [], 0

    def read(self):
        try:
            stream = self.subscribe()
            number, snapshot = next(stream)
            assert (number, list(snapshot)) == (self.last, ["task"])
            for number, event in stream:
                assert number == self.last + 1
                self.last = number
                self.events.append(event)
        except ConnectionError:
            self.cuts += 1
            return False
        return True

    def follow(self):
        wait_for(self.read, "the stream ends cleanly", seconds=60)


def start_cluster(serve, cleanup, tmp_path, config, *flags):
    port = free_port()
    address = f"127.0.0.1:{port}"
    flags = [*flags, "--max-attempts=5", f"--public-url=http://{address}"]
    replicas = [serve(*flags, f"--listen=127.0.0.1:{free_port()}") for _ in range(2)]
    env = {"LISTEN": address, "REPLICA_A": replicas[0].address, "REPLICA_B": replicas[1].address}
    proxy = cleanup.enter_context(Process(["haproxy", "-db", "-f", ROOT / "deploy" / config], tmp_path, env))
    proxy.await_port(port)
    return address, dict(zip("ab", replicas, strict=True)), proxy


def is_down(proxy, name):
    """The proxy's latest verdict on a replica. A slow one may fail a check at any time."""
    return re.findall(rf"a2ad/{name} is (UP|DOWN)", proxy.log())[-1:] == ["DOWN"]


def restart(name, replica, proxy):
    assert replica.stop() == 0
    wait_for(lambda: is_down(proxy, name), "the proxy misses the replica")
    replica.start()
    wait_for(lambda: not is_down(proxy, name), "the proxy uses the replica again")


def test_grpc_and_sse_streams_survive_a_rolling_restart_by_resuming(serve, cleanup, database, tmp_path):
    flags = ["--store", database, "--drain=500ms"]
    address, replicas, proxy = start_cluster(serve, cleanup, tmp_path, "haproxy.cfg", *flags)
    rest = Rest(f"http://{address}")
    assert rest.card()["supportedInterfaces"][-1]["url"] == address

    task_id = rest.start(f"stream {CHUNKS} 25")
    followers = [Follower(subscribe, address, task_id) for subscribe in (over_sse, over_grpc)]
    with ThreadPoolExecutor() as pool:
        following = [pool.submit(follower.follow) for follower in followers]

        def await_progress():
            goal = max(follower.last for follower in followers) + 20
            wait_for(
                lambda: all(follower.last > goal for follower in followers) or any(each.done() for each in following),
                "both streams move on",
            )

        for name, replica in replicas.items():
            await_progress()
            restart(name, replica, proxy)
        for each in following:
            each.result()

    expected = [f"{number:032}" for number in range(CHUNKS)]
    for follower in followers:
        assert follower.cuts > 0
        assert streamed_texts(follower.events) == expected
        assert state(follower.events[-1]["statusUpdate"]) == "COMPLETED"
    assert texts(rest.get(task_id)["artifacts"][0]) == ["".join(expected)]


def grpc_sender(address, cleanup):
    # Channels would otherwise share one connection.
    channel = cleanup.enter_context(grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]))
    send = A2AServiceStub(channel).SendMessage
    return lambda body: MessageToDict(send(ParseDict(body, types.SendMessageRequest()), 30))


def rest_sender(address, cleanup):
    rest = Rest(f"http://{address}", kept_connections=1)
    cleanup.callback(rest.http.close)
    return lambda body: rest.call("POST", "/message:send", body)


def test_a_rolling_restart_behind_a_tcp_balancer_fails_no_call_that_is_retried_once(serve, cleanup, database, tmp_path):
    flags = ["--store", database, "--dedupe", "--drain-delay=5s", "--drain=2s"]
    address, replicas, proxy = start_cluster(serve, cleanup, tmp_path, "haproxy-tcp.cfg", *flags)
    # Each of these connects in turn, so both replicas have connections of both kinds.
    senders = [sender(address, cleanup) for sender in [grpc_sender] * 4 + [rest_sender] * 4]
    tasks = [send({"message": message("hi")})["task"]["id"] for send in senders]
    over, give_up = threading.Event(), time.monotonic() + 120

    def load(send):
        while not over.is_set() and time.monotonic() < give_up:
            body = {"message": message("sleep 30")}
            try:
                task = send(body)["task"]
            except (grpc.RpcError, httpx.TransportError, Refused):
                task = send(body)["task"]
            assert state(task) == "COMPLETED"
            tasks.append(task["id"])

    with ThreadPoolExecutor(len(senders)) as pool:
        loads = [pool.submit(load, send) for send in senders]
        try:
            for name, replica in replicas.items():
                # This turn keeps the replica draining, and so refusing new turns, for the whole of --drain.
                tasks.append(replica.rest.start("sleep 600000"))
                before = len(tasks)
                restart(name, replica, proxy)
                assert "outlasted the drain" in replica.log()
                assert len(tasks) > before
        finally:
            over.set()
        for each in loads:
            each.result()
    assert Rest(f"http://{address}").call("GET", "/tasks")["totalSize"] == len(set(tasks)) == len(tasks)
