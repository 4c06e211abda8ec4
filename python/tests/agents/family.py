"""Parents and children that do what the first word of the task's first message says.

The tests run them both on the server and in `a2ad.testing`, under the name `self`.
"""

import asyncio
import sys
from datetime import timedelta

import a2ad


def summary(children):
    return ", ".join(f"{key} {child.state.removeprefix('TASK_STATE_')} {child.text}" for key, child in children.items())


async def say(turn, word):
    return word.upper()


async def stream(turn, word):
    for letter in word:
        await turn.write(letter)
    return "This is not the result."


async def refuse(turn):
    return turn.fail("no")


async def sleep(turn, seconds):
    return f"woken by {turn.woken_by}" if turn.woken_by else turn.wait(seconds=timedelta(seconds=float(seconds)))


async def stall(turn):
    await turn.progress("busy")
    await asyncio.Event().wait()


async def impatient(turn):
    await turn.call("a", "self", "stall")
    return turn.woken_by or turn.wait(children="any", seconds=0.2)


async def spill(turn):
    await turn.write("notes")
    await turn.add_file("a.txt", b"hi")
    return turn.fail("why", data={"code": "full"})


async def inspect(turn):
    await turn.call("a", "self", "spill")
    await turn.call("b", "self", "say b")
    children = await asyncio.gather(*map(turn.await_child, "ab"))
    return turn.reply(data=[[c.text, c.reason, c.data, [file.content.decode() for file in c.files]] for c in children])


async def curious(turn):
    if turn.text == "curious":
        return turn.ask("Which?")
    return f"chose {turn.text}"


async def fan(turn):
    await turn.call("a", "self", "say a")
    await turn.call("a", "self", {"messageId": "again", "parts": [{"text": "say a"}]})
    await turn.call("b", "self", {"parts": [{"text": "stream bee"}]})
    await turn.call("c", "self", "refuse")
    if not turn.woken_by:
        return turn.wait(children="all", seconds=60)
    return f"{turn.woken_by}: {summary(await turn.children())}"


async def race(turn):
    await turn.call("fast", "self", "sleep 0.05")
    await turn.call("free", "self", "sleep 600", detached=True)
    await turn.call("slow", "self", "sleep 600")
    if not turn.woken_by:
        return turn.wait(children="any")
    return " ".join(key for key, child in (await turn.children()).items() if child.ended)


async def deadline(turn):
    await turn.call("slow", "self", "sleep 600")
    return turn.woken_by or turn.wait(children="all", seconds=0.05)


async def relay(turn):
    await turn.call("a", "self", "curious")
    if turn.state.pop("asked", False):
        await turn.answer_child("a", turn.text)
    child = (await turn.children())["a"]
    if child.question is not None:
        turn.state["asked"] = True
        return turn.ask(child.question)
    return child.text if child.succeeded else turn.wait(children="all")


async def interview(turn):
    """Asks five questions, and replies with the answers."""
    heard = turn.state.setdefault("heard", [])
    heard.append(turn.text)
    return turn.ask("Sure?") if len(heard) <= 5 else " ".join(heard[1:])


async def insist(turn):
    await turn.call("a", "self", "interview")
    yes = {"messageId": "m", "parts": [{"text": "yes"}]}
    unnamed = {"parts": [{"text": "ok"}]}
    for answer in (yes, yes, yes | {"parts": [{"text": "no"}]}, yes, yes | {"messageId": "n"}, unnamed, unnamed):
        await turn.await_child("a")
        await turn.answer_child("a", answer)
    return (await turn.await_child("a")).text


async def tree(turn, depth):
    if depth == "0":
        return "1"
    for key in "ab":
        await turn.call(key, "self", f"tree {int(depth) - 1}")
    a, b, again = await asyncio.gather(*map(turn.await_child, "aba"))
    assert a == again
    return str(int(a.text) + int(b.text))


async def tally(turn, seconds):
    """Waits twice after each message, and shows what it had on each turn."""
    turn.state["turns"] = turn.state.get("turns", 0) + 1
    charged_in = await turn.step("charge", lambda: turn.state["turns"])
    await turn.write(f"turn {turn.state['turns']} wake {turn.wakes} charge {charged_in}")
    return turn.wait(seconds=float(seconds)) if turn.wakes < 2 else turn.ask("More?")


async def stumble(turn):
    """Is cut short after a step on each first attempt."""
    turn.state["turns"] = turn.state.get("turns", 0) + 1
    await turn.step(f"step {turn.wakes}", int)
    await turn.write(f"turn {turn.state['turns']} attempt {turn.attempt}")
    if turn.attempt == 1:
        return turn.cut_short("on purpose")
    return None if turn.wakes else turn.wait(seconds=0)


async def recall(turn):
    """Reads its history before its task exists, and again in a follow-up."""

    async def histories():
        found = [await turn.history(), await turn.history(2), await turn.history(limit=0)]
        return [[message["parts"][0]["text"] for message in history] for history in found]

    if turn.task is None:
        turn.state["first"] = await histories()
        await turn.write("draft")
        await turn.set_metadata({"cost": 2})
        return turn.ask("More?")
    await turn.progress("busy")
    artifacts = [artifact["artifactId"] for artifact in (await turn.find_task(turn.task_id))["artifacts"]]
    seen = {"task": sorted(turn.task), "first": turn.state["first"], "later": await histories(), "artifacts": artifacts}
    return turn.reply(data=seen)


async def reuse(turn):
    await turn.call("a", "self", "say Oslo")
    await turn.call("a", "self", "say Lima")


async def stray(turn):
    await turn.call("a", "stranger", "hi")
    await turn.await_child("a")


async def agent(turn):
    name, *arguments = turn.state.setdefault("script", turn.text).split()
    return await globals()[name](turn, *arguments)


def plain(turn):
    if turn.text != "parent":
        return turn.ask("Which?") if turn.text == "child" else turn.text.upper()
    if turn.woken_by:
        return f"{turn.state['question']} {turn.children()['a'].text}"
    turn.call("a", "self", "child")
    turn.state["question"] = turn.await_child("a").question
    turn.answer_child("a", "this")
    return turn.wait(children="all")


if __name__ == "__main__":
    a2ad.run(globals()[sys.argv[1]], slots=int(sys.argv[2]))
