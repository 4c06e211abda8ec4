"""Agents that write awkward values. The tests run them both on the server and in `a2ad.testing`."""

import asyncio
import contextvars
import datetime
import decimal
import json

FIRST_HALF, SECOND_HALF = json.loads(r'["\ud83d", "\ude00"]')
NAMES = ["é" * 135 + ".csv", "é" * 135 + ".txt", "é" * 135 + ".csv", "two\nlines"]

region = contextvars.ContextVar("region", default="unset")


def nested(levels):
    value = float("inf")
    for _ in range(levels):
        value = [value]
    return value


def awkward():
    return {
        "pear": {"z": 1, "é": 2, "a": [{"y": None, "x": True}], "\U0001f600": 3, "\uffff": 4},
        "fig": {42: "int", "42": "str", (1, "a"): "tuple", None: "none", 1.5: "float", FIRST_HALF: "half"},
        "tuples": [(), (1, (2, [3]))],
        "integers": [1234567890123456789, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**40],
        "floats": [1.0, -0.0, 0.1, 1e30, 5e-324, float("inf"), float("-inf"), float("nan")],
        "texts": [FIRST_HALF, FIRST_HALF + SECOND_HALF, SECOND_HALF + "é\\n\n", "\0"],
        "lookalikes": [{"a2ad/tuple": [1]}, {"b": 1, "a2ad/int": "0"}, {"a2ad/dict": 1}],
        "standard": [decimal.Decimal("1.10"), b"\xff", {1, 2}, datetime.date(2026, 1, 2)],
        "deep": nested(123),
    }


async def keep(turn):
    result = await turn.step("make", lambda: None if turn.wakes else awkward())
    if not turn.wakes:
        turn.state = awkward()
        turn.memory = awkward()
        return turn.wait(seconds=0)
    return turn.reply(data=[repr(each) for each in (result, turn.state, turn.memory)])


async def count(turn):
    basket = turn.memory.setdefault("basket", {})
    basket[42] = basket.get(42, 0) + 1
    return repr(basket)


async def rotate(turn):
    """Changes nothing but the order of the memory's keys."""
    turn.memory = turn.memory or {"a": 0, "b": 0, "c": 0}
    oldest = next(iter(turn.memory))
    turn.memory[oldest] = turn.memory.pop(oldest)
    return "".join(turn.memory)


async def echo(turn):
    return turn.reply(data={"seen": repr(turn.data[0]), "again": turn.data[0]})


async def halves(turn):
    for piece in (FIRST_HALF, "", SECOND_HALF + "a" + FIRST_HALF, "b" + SECOND_HALF, FIRST_HALF):
        await turn.write(piece)
    text = FIRST_HALF + SECOND_HALF + FIRST_HALF
    await turn.progress(text)
    await turn.set_metadata({text: text})
    await turn.add_data([text], name=text)
    await turn.add_file(text, b"")
    await turn.step(text, str, text)
    await turn.artifacts_named(text)
    await turn.call(text, "self", "parrot " + text)
    return turn.ask(text + (await turn.await_child(text)).text)


async def parrot(turn):
    return turn.text.split()[1]


async def names(turn):
    for name in NAMES:
        await turn.add_file(name, b"x")
        await turn.add_data(1, name=name)


def price():
    return f"{region.get()} {decimal.Decimal('2.665').quantize(decimal.Decimal('0.01'))}"


async def context(turn):
    """Reports the context of the turn and of its threads, and then spoils it."""
    seen = {price(), await turn.step("price", price), await asyncio.to_thread(price)}
    region.set("spoiled")
    decimal.getcontext().rounding = decimal.ROUND_DOWN
    return ", ".join(seen)


def set_up_context():
    region.set("north")
    decimal.setcontext(decimal.Context(rounding=decimal.ROUND_HALF_UP))


async def agent(turn):
    return await globals()[turn.text.split()[0]](turn)
