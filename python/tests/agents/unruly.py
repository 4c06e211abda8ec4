"""An agent whose turns misbehave as their first word says. KIND makes it a function, a plain one or an executor."""

import asyncio
import atexit
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import a2ad
from a2ad import _threads, _watchdog, _worker

_watchdog.STALL_SECONDS = 1
_worker._GIVE_UP_SECONDS = float(os.environ.get("GIVE_UP", 60))
_worker._GIVE_UP_TURNS_SECONDS = float(os.environ.get("GIVE_UP_TURNS", 600))
_threads._ROOM_SECONDS = float(os.environ.get("ROOM", 60))
if "EXIT_ON_HUP" in os.environ:
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(7))
ERRORS = {"exit": SystemExit, "interrupt": KeyboardInterrupt, "close": GeneratorExit}


def block_until(file):
    print("blocking", file, flush=True)
    while not Path(file).exists():
        time.sleep(0.02)


async def pid():
    return os.getpid()


async def hold(file):
    print("holding", flush=True)
    while not Path(file).exists():
        await asyncio.sleep(0.02)


async def throw(error, where):
    def tool():
        raise ERRORS[error](2)

    async def async_tool():
        tool()

    if where == "callback":
        asyncio.get_running_loop().call_soon(tool)
        await asyncio.Event().wait()
    ways = {
        "turn": async_tool,
        "gather": lambda: asyncio.gather(async_tool(), asyncio.sleep(0)),
        "wait_for": lambda: asyncio.wait_for(async_tool(), 60),
        "task": lambda: asyncio.create_task(async_tool()),
        "thread": lambda: asyncio.to_thread(tool),
    }
    await ways[where]()


async def catch():
    try:
        await throw("exit", "gather")
    except SystemExit as error:
        return f"caught {error.code}"


async def forget():
    await asyncio.wait([asyncio.create_task(throw("exit", "turn"))])
    return "went on"


async def take_signal():
    signal.signal(signal.SIGINT, signal.default_int_handler)


async def block(file):
    block_until(file)
    return os.getpid()


async def hold_lock(seconds):
    ctypes.PyDLL(None).sleep(int(seconds))


async def linger(how):
    atexit.register(print, "atexit ran", end="")
    if how == "pool":
        asyncio.get_running_loop().run_in_executor(None, block_until, "go")
    elif how == "atexit":
        atexit.register(block_until, "go")
    else:
        threading.Thread(target=block_until, args=("go",)).start()


async def act(words):
    name, *arguments = words.split()
    return str(await globals()[name](*arguments))


async def function(turn):
    await turn.progress()
    return await act(turn.text)


def plain(turn):
    turn.progress()
    name, *arguments = turn.text.split()
    if name == "throw":
        raise ERRORS[arguments[0]](2)
    if name == "block":
        block_until(*arguments)
    return str(os.getpid())


async def stepping(turn):
    await turn.progress()
    if turn.text.startswith("block"):
        await turn.step("block", block_until, turn.text.split()[1])
    return str(os.getpid())


class Executor:
    async def execute(self, context, queue):
        from a2a.server.tasks import TaskUpdater
        from a2a.types import Part

        updater = TaskUpdater(queue, context.task_id, context.context_id)
        await updater.start_work()
        await updater.complete(updater.new_agent_message([Part(text=await act(context.get_user_input()))]))

    async def cancel(self, context, queue):
        sys.exit(2)


if "LINGER" in os.environ:
    threading.Thread(target=block_until, args=("go",)).start()
kinds = {"function": function, "plain": plain, "stepping": stepping, "executor": Executor()}
a2ad.run(kinds[os.environ.get("KIND", "function")], slots=int(os.environ.get("SLOTS", 64)), card={"name": "Scripted"})
print("run has returned")
