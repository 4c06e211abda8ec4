"""Agents that take steps. Most wait once and then report, so that their steps are made and then found again."""

import asyncio
import contextlib
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import a2ad
import httpx
import pydantic
from a2ad import Step


def record(effect):
    with open("effects", "a") as effects:
        print(effect, file=effects)
    return effect


def twice(turn, seen):
    """Replies with what the first run and the wake have seen."""
    turn.state.setdefault("seen", []).append(seen)
    return turn.reply(data=turn.state["seen"]) if turn.wakes else turn.wait(seconds=0)


class Declined(Exception):
    def __init__(self, *, card):
        super().__init__(f"{card} is declined")
        self.card = card


def charge(card):
    record(card)
    if card == "red":
        raise Declined(card=card)
    return f"paid by {card}"


async def cards(turn):
    seen = []
    for card in ("red", "green", "blue"):
        try:
            seen.append(
                await (turn.step("charge", charge, card=card) if turn.wakes else turn.step("charge", charge, card))
            )
        except Declined as error:
            seen.append([str(error), error.card])
    return twice(turn, seen)


class Document:
    def __init__(self, title):
        self.title = title
        self.reads = 0

    def read(self):
        self.reads += 1
        return record(self.title)


def digest(document):
    return record(document["title"]) if isinstance(document, dict) else document.read()


CALLS = {
    "argument": lambda title: (record, title),
    "partial": lambda title: (partial(record, title),),
    "scalar": lambda title: (lambda: record(title),),
    "default": lambda title: (lambda own=title: record(own),),
    "dict": lambda title: (lambda document: (lambda: digest(document),))({"title": title}),
    "object": lambda title: (lambda document: (lambda: digest(document),))(Document(title)),
    "passed": lambda title: (digest, Document(title)),
    "method": lambda title: (Document(title).read,),
    "url": lambda title: (lambda url: record(url.path), httpx.URL(title)),
}
# Nothing can tell these calls apart but their order.
BLIND_CALLS = {
    "stream": lambda title: (lambda stream: record(stream.read()), io.StringIO(title)),
    "stream-method": lambda title: (io.StringIO(title).read,),
    "stream-closure": lambda title: (lambda stream: (lambda: record(stream.read()),))(io.StringIO(title)),
}


async def branches(turn, how):
    """The branch that is first in the first run is last in the wake."""
    first_is_done = asyncio.Event()

    async def branch(title):
        await turn.step("fetch", str, title)
        if title == "ab"[turn.wakes]:
            await first_is_done.wait()
        result = await turn.step("digest", *(CALLS | BLIND_CALLS)[how](title))
        first_is_done.set()
        return result

    return twice(turn, await asyncio.gather(branch("a"), branch("b")))


async def reorder(turn, how):
    return twice(turn, {title: await turn.step("digest", *CALLS[how](title)) for title in ("ab", "ba")[turn.wakes]})


async def in_order(turn):
    """One branch makes the calls that differ in a library's object, and the parallel ones share theirs."""
    call = BLIND_CALLS["stream"]
    seen = [await asyncio.wait_for(turn.step("read", *call(title)), 20) for title in "ab"]
    seen += await asyncio.gather(*(turn.step("read", *call(title)) for title in "cd"))
    client = io.StringIO("e")

    async def branch():
        return await turn.step("sample", client.getvalue)

    return twice(turn, "".join(seen + await asyncio.gather(branch(), branch())))


TALLY = {}


async def tallied(turn):
    """The closure holds a module's dict that differs in each run, beside the one that tells the calls apart."""
    tally = TALLY
    tally["wakes"] = turn.wakes

    def read(document):
        return lambda: tally and digest(document)

    return twice(turn, {title: await turn.step("digest", read({"title": title})) for title in ("ab", "ba")[turn.wakes]})


async def appending(turn):
    calls = []

    def pay():
        calls.append("paid")
        return record(len(calls))

    return twice(turn, [await turn.step("pay", pay) for _ in range(3)])


class Ledger:
    def __init__(self):
        self.total = 0

    def charge(self, amount):
        self.total += record(amount)
        return self.total

    def balance(self):
        return self.total


LEDGER = Ledger()


async def account(turn, lifetime):
    ledger = LEDGER if lifetime == "process" else Ledger()
    seen = [await turn.step("balance", ledger.balance)]
    seen += [await turn.step("charge", ledger.charge, 5) for _ in range(2)]
    return twice(turn, [*seen, await turn.step("balance", ledger.balance)])


async def drifting(turn, key=None):
    return twice(turn, await turn.step(Step("charge", key=key), record, f"at{turn.wakes}"))


async def poll(turn, keyed=""):
    def check(wakes=turn.wakes if keyed else 0):
        raise LookupError(record(wakes))

    with contextlib.suppress(LookupError):
        await turn.step(Step(f"poll{keyed}", key=turn.wakes if keyed else None), check)
    return turn.wait(seconds=0) if turn.wakes < 3 else "gave up"


def flaky(failures, error=ConnectionError):
    step = a2ad.current_step()
    record(f"{step.name}:{step.attempt}:{step.idempotency_key}")
    if step.attempt <= failures:
        raise error("down")
    return step.attempt


async def retrying(turn):
    options = {"attempts": 3, "backoff": 0.01}
    seen = []
    for step, failures in [
        (Step("heals", **options), 2),
        (Step("stays", **options), 9),
        (Step("other", retry_on=KeyError, **options), 9),
        (Step("asked", retry_on=lambda error: "down" in str(error), **options), 1),
        ("once", 9),
    ]:
        try:
            seen.append(await turn.step(step, flaky, failures))
        except ConnectionError as error:
            seen.append(str(error))
    return twice(turn, seen)


async def throttled(turn, seconds):
    class Busy(Exception):
        retry_after = float(seconds)

    record("top")
    began = await turn.step("clock", turn.now)
    await turn.step(Step("model", attempts=2, backoff=0), flaky, 1, Busy)
    return turn.reply(data=turn.now() - began)


async def slow(turn, kind):
    released = threading.Event()

    async def coroutine():
        if record(a2ad.current_step().attempt) != 2:
            await asyncio.Event().wait()
        return "in time"

    def thread():
        if record(a2ad.current_step().attempt) != 2:
            released.wait(20)
        return "in time"

    function = coroutine if kind == "coroutine" else thread
    seen = [await turn.step(Step("again", attempts=2, backoff=0, timeout=0.3), function)]
    try:
        await turn.step(Step("once", timeout=0.3), function)
    except TimeoutError as error:
        seen.append(str(error))
    released.set()
    return twice(turn, seen)


async def nested(turn):
    async def outer():
        paid = await turn.step("charge", charge, "green")
        if record(a2ad.current_step().name) and a2ad.current_step().attempt == 1:
            raise ConnectionError
        return paid

    return twice(turn, await turn.step(Step("order", attempts=2, backoff=0), outer))


async def siblings(turn):
    started = asyncio.Event()
    declined = asyncio.Event()

    async def pay():
        started.set()
        await declined.wait()
        await asyncio.sleep(0.05)
        return record(f"paid{turn.wakes}")

    async def succeed():
        paid = await turn.step("pay", pay)
        return paid if turn.wakes else await turn.step("next", record, "next")

    async def fail():
        await started.wait()
        await turn.step("charge", charge, "red")

    if turn.wakes:
        return await succeed()
    with contextlib.suppress(Declined):
        await asyncio.gather(succeed(), fail())
    declined.set()
    return turn.wait(seconds=0)


async def impatient(turn):
    started = threading.Event()
    released = threading.Event()

    def pay():
        started.set()
        released.wait(20)
        return record("paid")

    work = asyncio.ensure_future(turn.step("pay", pay))
    if turn.wakes:
        released.set()
        return await work
    await asyncio.to_thread(started.wait)
    work.cancel()
    await asyncio.wait([work])
    released.set()
    return turn.wait(seconds=0)


class Line(pydantic.BaseModel):
    price: Decimal


@dataclass
class Receipt:
    at: datetime
    lines: list[Line]


def receipt() -> Receipt:
    record("receipt")
    return Receipt(datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")), [Line(price="1.10")])


async def typed(turn):
    return twice(turn, repr(await turn.step("receipt", receipt)))


async def unstorable(turn, why):
    function = (lambda: receipt()) if why == "unannotated" else (lambda: record("receipt") * (3 << 20))
    try:
        await turn.step(Step("receipt", attempts=3, backoff=0), function)
    except (TypeError, ValueError) as error:
        return twice(turn, str(error))


async def many(turn, count, size):
    async def make(index):
        return f"{index} {turn.wakes}".ljust(int(size))

    results = await asyncio.gather(*(turn.step("make", make, index) for index in range(int(count))))
    return twice(turn, results == [f"{index} 0".ljust(int(size)) for index in range(int(count))])


async def billed(turn):
    async def ask():
        await turn.add_usage(model="large", input_tokens=10, output_tokens=1)

    await turn.step("ask", ask)
    await turn.step("ask", lambda: a2ad.current_step().add_usage(model="large", input_tokens=20, output_tokens=2))
    await turn.add_usage(model="small", input_tokens=5)
    return twice(turn, "billed")


async def until(file):
    Path("pid").write_text(str(os.getpid()))
    print("holding", file)
    while not Path(file).exists():
        await asyncio.sleep(0.01)


async def refund(turn):
    async def notify():
        record(a2ad.current_step().idempotency_key)
        await until("go")

    await turn.step("refund", record, "refund")
    await turn.step("notify", notify)
    return f"attempt {turn.attempt}"


async def fragile(turn):
    await turn.step("charge", charge, "green")
    try:
        return f"shipped in try {await turn.step('ship', flaky, 2)}"
    except ConnectionError as error:
        raise RuntimeError("no shipment") from error


async def personal(turn):
    await turn.step(f"named {turn.task_id}", record, "named")
    await turn.step(Step("keyed", key=f"order-{turn.task_id}"), record, "keyed")
    for own in (f"order-{turn.task_id}", Path("orders", turn.task_id), UUID(turn.task_id)):
        await turn.step("passed", lambda _: record("passed"), own)

    def read(document):
        return lambda: digest(document)

    for title in ("ab", "ba")[turn.attempt - 1]:
        assert await turn.step("digest", read({"title": title, "task": turn.task_id})) == title
    await turn.step("ship", flaky, 1)
    return f"attempt {turn.attempt}"


async def persistent(turn, child_name):
    key = "order#7"
    await turn.call(key, "self", child_name)
    while not (child := await turn.await_child(key)).succeeded:
        key = await turn.retry_child(key)
    return twice(turn, [key, child.text, list(await turn.children())])


async def agent(turn):
    name, *arguments = turn.text.split()
    return await globals()[name](turn, *arguments)


def plain(turn):
    def outer():
        a2ad.current_step().add_usage(model="large", input_tokens=1)
        return turn.step(Step("inner", attempts=2, backoff=0), flaky, 1), threading.get_ident() == own_thread

    own_thread = threading.get_ident()
    seen = [*turn.step("outer", outer), turn.step("sleep", asyncio.sleep, 0, "awaited")]
    with ThreadPoolExecutor(2) as pool:
        seen += pool.map(lambda card: turn.step("charge", charge, card), ["green", "blue"])
    for step, call in [("decline", (charge, "red")), (Step("hang", timeout=0.05), (time.sleep, 2))]:
        try:
            turn.step(step, *call)
        except (Declined, TimeoutError) as error:
            seen.append(type(error).__name__)
    turn.add_usage(model="small", output_tokens=1)
    return twice(turn, seen)
