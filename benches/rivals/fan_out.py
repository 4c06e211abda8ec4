"""A parent that fans out to children, each of which returns its text upper-cased, on a2ad and on DBOS.

`parent` and `child` are workers of a2ad. The parent's message is the number of children, and its reply is the number
that gave the right answer.

`dbos URL CLIENTS SECONDS` runs parents with ten children on that PostgreSQL database, in a closed loop of CLIENTS
callers, and prints one line of JSON. It needs requirements-dbos.txt, and not the a2ad package.
"""

# DBOS is not installed beside the linters, so there its decorators have no types.
# mypy: disable-error-code="import-not-found, untyped-decorator"

import asyncio
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from threading import Barrier

DBOS_CHILDREN = 10
WARM_UP_SECONDS = 1
START_SECONDS = 60
# This is enough that the benchmark's turns never wait for a slot.
SLOTS = 10_000


def texts(count: int) -> list[str]:
    return [f"child {index}" for index in range(count)]


def work(role: str) -> None:
    import a2ad

    async def parent(turn: a2ad.Turn) -> a2ad.Outcome | str:
        if not turn.woken_by:
            for text in texts(int(turn.text)):
                await turn.call(text, "child", text)
            return turn.wait(children="all")
        children = await turn.children()
        return str(sum(each.succeeded and each.text == key.upper() for key, each in children.items()))

    async def child(turn: a2ad.Turn) -> str:
        return turn.text.upper()

    a2ad.run(parent if role == "parent" else child, slots=SLOTS)


async def call_dbos(url: str, seconds: float, ready: Barrier, index: int, clients: int) -> tuple[float, list[float]]:
    """Returns how long the measured calls took together, and each one's latency."""
    from dbos import DBOS

    # This version has no admin server, and it contacts Conductor only if it is given a key.
    config = {
        "name": "fan-out",
        "executor_id": f"process-{index}",
        "system_database_url": url,
        "enable_otlp": False,
        "log_level": "ERROR",
        # The default spends a round trip on checking a connection before each use.
        "db_engine_kwargs": {"pool_pre_ping": False},
    }
    DBOS(config=config)

    @DBOS.workflow()
    async def child(text: str) -> str:
        return text.upper()

    # These children run in their parent's process, so nothing is polled. Those of a queue would be.
    @DBOS.workflow()
    async def parent(count: int) -> int:
        handles = {text: await DBOS.start_workflow_async(child, text) for text in texts(count)}
        return sum([await handle.get_result() == text.upper() for text, handle in handles.items()])

    async def client(deadline: float, latencies: list[float]) -> None:
        while (began := time.monotonic()) < deadline:
            if await parent(DBOS_CHILDREN) != DBOS_CHILDREN:
                raise RuntimeError("a child gave a wrong answer")
            latencies.append(time.monotonic() - began)

    async def load(seconds: float) -> tuple[float, list[float]]:
        latencies: list[float] = []
        began = time.monotonic()
        await asyncio.gather(*(client(began + seconds, latencies) for _ in range(clients)))
        return time.monotonic() - began, latencies

    DBOS.launch()
    try:
        await load(WARM_UP_SECONDS)
        ready.wait(START_SECONDS)
        return await load(seconds)
    finally:
        DBOS.destroy()


def run_dbos_process(url: str, seconds: float, ready: Barrier, index: int, clients: int) -> tuple[float, list[float]]:
    try:
        return asyncio.run(call_dbos(url, seconds, ready, index, clients))
    except BaseException:
        ready.abort()
        raise


def measure_dbos(url: str, clients: int, seconds: float) -> None:
    """The interpreter's lock is what limits DBOS, so the callers are spread over a process for each core."""
    count = min(clients, len(os.sched_getaffinity(0)))
    shares = [len(range(index, clients, count)) for index in range(count)]
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(count) as pool:
        results = list(pool.map(partial(run_dbos_process, url, seconds, manager.Barrier(count)), range(count), shares))
    latencies = [latency for _, measured in results for latency in measured]
    elapsed = max(elapsed for elapsed, _ in results)
    print(json.dumps({"operations": len(latencies), "seconds": elapsed, "latencies": latencies}))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["parent" | "child" as role]:
            work(role)
        case ["dbos", url, clients, seconds]:
            measure_dbos(url, int(clients), float(seconds))
        case _:
            sys.exit("usage: fan_out.py parent|child, or fan_out.py dbos URL CLIENTS SECONDS")
