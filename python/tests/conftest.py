import sys
from functools import partial

import pytest

from hosts import InProcess, OnServer
from support import AGENTS, KEYS, Process, Server, command


@pytest.fixture
def processes():
    started = []
    yield started
    for process in reversed(started):
        process.kill()
        print(process.log()[-4000:])


@pytest.fixture
def serve(processes, tmp_path):
    """Starts a server. Those of one test share a store."""

    def start(*flags, **options):
        server = Server(flags, tmp_path, **options)
        processes.append(server)
        server.wait_until_listening()
        return server

    return start


@pytest.fixture
def server(serve):
    return serve("--worker", command())


@pytest.fixture
def worker(processes, tmp_path):
    """Starts a remote worker. Its keyword arguments are environment variables."""

    def start(server, *, connects=True, **env):
        connected = server.log().count("a worker has connected")
        env = {"A2AD_URL": server.url, "A2AD_KEY": KEYS["fleet"]} | env
        process = Process([sys.executable, AGENTS / "scripted.py"], tmp_path, env)
        processes.append(process)
        if connects:
            server.wait_for_workers(connected + 1)
        return process

    return start


@pytest.fixture(params=["server", "testing"])
def host(request, serve, tmp_path, monkeypatch, caplog):
    """Starts one of the agents in a file, on the server or in `a2ad.testing`. The two must behave alike."""
    monkeypatch.chdir(tmp_path)
    return partial(OnServer, serve, tmp_path) if request.param == "server" else partial(InProcess, caplog)
