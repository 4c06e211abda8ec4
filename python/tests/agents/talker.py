"""Agents whose turns meet in one conversation. A turn that is given a name waits until the file of that name exists."""

import asyncio
import time
from pathlib import Path


async def hold(name):
    Path(f"{name}.began").touch()
    while not Path(name).exists():
        await asyncio.sleep(0.01)


async def count(turn):
    turn.memory["seen"] = turn.memory.get("seen", 0) + 1
    return f"That is message {turn.memory['seen']}."


async def forgetful(turn):
    await turn.progress()
    await hold(turn.text)
    return turn.text


async def note(turn):
    """Takes `set NAME`, `append NAME` or `show`."""
    action, _, name = turn.text.partition(" ")
    if action == "show":
        return turn.reply(data=turn.memory)
    if action == "set":
        turn.memory[name] = True
    else:
        turn.memory.setdefault("notes", []).append(name)
    await hold(name)
    return name


def hidden(turn):
    """Uses the memory on a thread, in a way that no search of its code can find."""
    memory = getattr(turn, "MEMORY".lower())
    memory["seen"] = memory.get("seen", 0) + 1
    Path(f"{turn.text}.began").touch()
    while not Path(turn.text).exists():
        time.sleep(0.01)
    return str(memory["seen"])


def within(turn, text):
    return {"contextId": turn.context_id, "parts": [{"text": text}]}


async def nest(turn):
    """Awaits a child in its own context, down to the depth 0, and then reads back what they have all noted."""
    if turn.text == "show":
        return " ".join(sorted(turn.memory))
    turn.memory[turn.text] = True
    if turn.text != "0":
        await turn.call("deeper", "self", within(turn, str(int(turn.text) - 1)))
        await turn.await_child("deeper")
    if turn.text != "2":
        return "done"
    await turn.call("show", "self", within(turn, "show"))
    return (await turn.await_child("show")).text


async def crowd(turn):
    """Has three children count in one context."""
    if turn.text == "count":
        seen = turn.memory.get("seen", 0) + 1
        await asyncio.sleep(0.05)
        turn.memory["seen"] = seen
        return str(seen)
    for key in "abc":
        await turn.call(key, "self", within(turn, "count"))
    return " ".join(sorted([(await turn.await_child(key)).text for key in "abc"]))


async def clash(turn):
    """Has a child count while a child of its own does, in the same context."""
    turn.memory["seen"] = turn.memory.get("seen", 0) + 1
    if turn.text == "0":
        return "done"
    await turn.call("deeper", "self", within(turn, str(int(turn.text) - 1)))
    return (await turn.await_child("deeper")).state
