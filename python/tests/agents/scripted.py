"""An agent that does what the first word of its message says. A test releases it by making a file."""

import asyncio
import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import a2ad


async def until(file):
    while not Path(file).exists():
        await asyncio.sleep(0.01)


def record(effect):
    with open("effects", "a") as effects:
        print(effect, file=effects)
    return {"effect": effect, "pid": os.getpid()}


async def record_async(effect):
    return record(effect)


async def pid(turn):
    return str(os.getpid())


async def describe(turn):
    names = "text data caller attempt task_id context_id task metadata accepted_output_modes extensions trace message"
    seen = {name: getattr(turn, name) for name in names.split()}
    seen["files"] = [[file.name, file.media_type, repr(file.content), file.url] for file in turn.files]
    seen["types"] = [type(value).__name__ for value in turn.data]
    return turn.reply(data=seen)


async def produce(turn):
    await turn.progress("busy")
    await turn.set_metadata({"cost": 2})
    for chunk in ("a", "", "b"):
        await turn.write(chunk)
    await turn.add_file("dot.png", b"\x89PNG")
    await turn.add_file("far", url="https://example.com/far", media_type="text/csv")
    await turn.add_data([1, None])
    await turn.add_data({"second": True})


async def upload(turn, file):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    await turn.add_file(file, Path(file))
    return str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


async def break_upload(turn):
    def export():
        yield b"x" * 3_000_000
        raise ConnectionError

    with contextlib.suppress(ConnectionError):
        await turn.add_file("sales.csv", export())


async def end(turn, how):
    return None if how == "silently" else getattr(turn, how)("because")


async def look(turn, task_id):
    found = await turn.find_task(task_id)
    tasks = {"references": await turn.references(), "context": await turn.context(), "found": [found] if found else []}
    return turn.reply(data={name: [task["id"] for task in listed] for name, listed in tasks.items()})


async def named(turn, name):
    return turn.reply(data=await turn.artifacts_named(name))


async def hoard(turn, count):
    for _ in range(int(count)):
        await turn.step("fill", lambda: "x" * 10_000)


async def hold(turn, file):
    try:
        await turn.write(f"attempt {turn.attempt}")
        print("holding", file)
        await until(file)
        await turn.write(f" by {os.getpid()}")
    except asyncio.CancelledError:
        print("stopped:", turn.stop_reason)
        raise


async def block(turn, seconds):
    await turn.write("before")
    time.sleep(float(seconds))
    await turn.write(" after")


async def nap(turn, seconds):
    deadline = turn.state.setdefault("deadline", turn.now() + float(seconds))
    if turn.now() < deadline:
        return turn.wait(seconds=deadline - turn.now())
    return str(turn.now())


async def fork(turn, seconds):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(10,))
    child.start()
    time.sleep(float(seconds))
    child.terminate()
    child.join()
    return str(child.exitcode)


def square(number):
    return number * number


async def pool(turn, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as processes:
        return str(await asyncio.wrap_future(processes.submit(square, 7)))


async def signal_a_thread(turn):
    threading.Timer(0.5, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()


async def nest(turn, levels):
    data = 1
    for _ in range(int(levels)):
        data = {"inner": data}
    await turn.call("deep", "nobody", {"parts": [{"data": data}]})


async def flood(turn, count, size):
    for _ in range(int(count)):
        await turn.write("x" * int(size))


async def pour(turn, file):
    await turn.progress()
    await until(file)
    for count in range(1, 201):
        await turn.write("x" * 250_000)
        print("poured", count)


async def crash(turn, how):
    turn.memory["count"] = 100
    if how == "exit":
        sys.exit(3)
    if how == "return":
        return {"not": "an outcome"}
    if how == "unreturned":
        turn.ask("Which?")
        return None
    if how == "unawaited":
        turn.write("lost")
        return None
    if how == "step":
        await turn.step("open", object)
    if how == "state":
        turn.state["all"] = "x" * 40_000
        return turn.ask("x" * 40_000)
    if how == "memory":
        turn.memory["all"] = "x" * 200_000
        return None
    raise asyncio.CancelledError if how == "cancel" else KeyError("a secret")


async def order(turn, file, then="complete"):
    results = [await turn.step("charge", record, "charge"), await turn.step("charge", record_async, "tip")]
    await hold(turn, file)
    results.append(await turn.step("ship", lambda: record_async("ship")))
    await turn.add_data(results)
    return turn.ask("More?") if then == "ask" else None


async def count(turn, file=None):
    turn.memory["count"] = turn.memory.get("count", 0) + 1
    if file:
        await hold(turn, file)
    return str(turn.memory["count"])


async def agent(turn):
    name, *arguments = turn.text.split()
    return await globals()[name](turn, *arguments)


# This has no `__main__` guard, so that `pool` shows that it needs none.
a2ad.run(
    agent,
    slots=int(os.environ.get("SLOTS", 64)),
    resumable=bool(os.environ.get("RESUMABLE")),
    card={"name": "Scripted", "capabilities": {"extensions": [{"uri": "urn:example:loud"}]}},
    on_abandon=lambda task_id, steps: print("abandoned", task_id, *sorted(steps)),
)
