"""A turn of many steps, each of which returns 10 KB of text, on a2ad and on DBOS.

`worker` is a worker of a2ad. A message is the number of steps, and the reply is the number that gave the right text.

`dbos URL TURNS STEPS SECONDS` runs TURNS workflows of STEPS steps at once on that database, again and again, and
prints one line of JSON. It needs requirements-dbos.txt, and not the a2ad package.
"""

# DBOS is not installed beside the linters, so there its decorators have no types.
# mypy: disable-error-code="import-not-found, untyped-decorator"

import asyncio
import json
import random
import sys
import time

RESULT_BYTES = 10_000
WARM_UP_STEPS = 20
# The text is random, so that neither store gains by compressing it.
TEXT = random.Random(1).randbytes(RESULT_BYTES).hex()


def page(index: int) -> str:
    start = index % RESULT_BYTES
    return TEXT[start : start + RESULT_BYTES]


def work() -> None:
    import a2ad

    async def read(index: int) -> str:
        return page(index)

    async def agent(turn: a2ad.Turn) -> str:
        return str(sum([await turn.step("read", read, index) == page(index) for index in range(int(turn.text))]))

    a2ad.run(agent)


async def measure_dbos(url: str, turns: int, steps: int, seconds: float) -> None:
    from dbos import DBOS

    config = {
        "name": "steps",
        "system_database_url": url if "://" in url else f"sqlite:///{url}",
        "enable_otlp": False,
        "log_level": "ERROR",
        # The default spends a round trip on checking a connection before each use.
        "db_engine_kwargs": {"pool_pre_ping": False},
    }
    DBOS(config=config)

    @DBOS.step()
    async def read(index: int) -> str:
        return page(index)

    @DBOS.workflow()
    async def turn(count: int) -> int:
        return sum([await read(index) == page(index) for index in range(count)])

    latencies: list[float] = []

    async def client(deadline: float) -> None:
        while (began := time.monotonic()) < deadline:
            if await turn(steps) != steps:
                raise RuntimeError("a step gave a wrong result")
            latencies.append(time.monotonic() - began)

    DBOS.launch()
    try:
        await turn(WARM_UP_STEPS)
        began = time.monotonic()
        await asyncio.gather(*(client(began + seconds) for _ in range(turns)))
        elapsed = time.monotonic() - began
    finally:
        DBOS.destroy()
    print(json.dumps({"operations": len(latencies) * steps, "seconds": elapsed, "latencies": latencies}))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker"]:
            work()
        case ["dbos", url, turns, steps, seconds]:
            asyncio.run(measure_dbos(url, int(turns), int(steps), float(seconds)))
        case _:
            sys.exit("usage: steps.py worker, or steps.py dbos URL TURNS STEPS SECONDS")
