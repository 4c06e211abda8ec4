"""Agents that pay, in the ways in which a rerun could pay twice or take another payment's receipt."""

import asyncio
import contextlib
import io
import sqlite3
import threading
import time
import urllib.error
import uuid
from collections import UserDict
from dataclasses import dataclass
from http.client import HTTPMessage
from types import SimpleNamespace

import a2ad
from a2ad import Step


def record(effect):
    with open("effects", "a") as effects:
        print(effect, file=effects)
    return effect


def twice(turn, seen):
    """Replies with what the first run and the wake have seen."""
    turn.state.setdefault("seen", []).append(seen)
    return turn.reply(data=turn.state["seen"]) if turn.wakes else turn.wait(seconds=0)


class Invoice:
    def __init__(self, who):
        self.who = who

    def pay(self):
        return record(self.who)


@dataclass(frozen=True)
class FrozenInvoice:
    who: str

    def pay(self):
        return record(self.who)


def row(who):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT ? AS who", [who]).fetchone()


def pay(invoice):
    return record(invoice.who if hasattr(invoice, "who") else invoice["who"])


def mark(invoice):
    invoice["paid"] = True
    return pay(invoice)


def closure(function, invoice):
    return (lambda: function(invoice),)


INVOICES = {"alice": {"who": "alice"}, "bob": {"who": "bob"}}
ALICES = Invoice("alice")
BOBS = Invoice("bob")
CALLS = {
    "global_method": lambda who: ((ALICES if who == "alice" else BOBS).pay,),
    "global_closure": lambda who: closure(pay, ALICES if who == "alice" else BOBS),
    "closure": lambda who: closure(pay, {"who": who}),
    "marked": lambda who: closure(mark, {"who": who}),
    "listed": lambda who: closure(pay, INVOICES[who]),
    "method": lambda who: (Invoice(who).pay,),
    "frozen": lambda who: (FrozenInvoice(who).pay,),
    "object": lambda who: (pay, Invoice(who)),
    "row": lambda who: (pay, row(who)),
    "mapping": lambda who: (pay, UserDict(who=who)),
    "namespace": lambda who: (pay, SimpleNamespace(who=who)),
}


async def next_invoice(turn, how):
    return twice(turn, await turn.step("pay", *CALLS[how](("alice", "bob")[turn.wakes])))


async def cut_short(turn):
    """The second step is unfinished, and began with a list that the first had changed."""
    done = []

    async def work(name):
        done.append(name)
        record(f"{name}:{a2ad.current_step().idempotency_key}")
        while name == "ship" and a2ad.current_step().attempt == 1:
            await asyncio.sleep(1)

    await turn.step("work", work, "pay")
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(turn.step("work", work, "ship"), 0.5)
    return twice(turn, None)


async def rekeyed(turn):
    return twice(turn, await turn.step(Step("pay", key=[None, "7"][turn.wakes]), pay, Invoice("alice")))


async def unkeyed(turn):
    return twice(turn, await turn.step(Step("pay", key=["7", None][turn.wakes]), record, "alice"))


async def referenced(turn):
    """The stored reference holds the first task's id."""
    reference = await turn.step("reference", lambda: f"order-{turn.task_id}")
    await turn.step(f"pay {reference}", lambda _: record("paid"), reference)
    await turn.step("mail", *closure(pay, {"who": "mailed", "reference": reference}))
    await turn.step("ship", lambda: 1 / (a2ad.current_step().attempt // 3))
    return "shipped"


async def persistent(turn):
    key = "order"
    await turn.call(key, "self", "referenced")
    for _ in range(2):
        await turn.await_child(key)
        key = await turn.retry_child(key)
    return (await turn.await_child(key)).text


async def insistent(turn):
    invoice = Invoice("alice")
    started = threading.Event()
    released = threading.Event()

    def charge():
        started.set()
        released.wait(20)
        return invoice.pay()

    for tries in range(100):
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(turn.step("pay", charge), 0.2)
        if tries and started.is_set():
            released.set()


async def fallback(turn, patience):
    async def first_bank():
        record("first")
        if not turn.wakes:
            await asyncio.Event().wait()

    try:
        await asyncio.wait_for(turn.step("first", first_bank), float(patience) if turn.wakes else 0.5)
    except asyncio.TimeoutError:
        return twice(turn, await turn.step("second", record, "second"))


async def overdue(turn):
    def call(_):
        record("start")
        time.sleep(0.5)
        record("end")
        ended.release()

    ended = threading.Semaphore(0)
    step = Step("call", limit="bank", timeout=0.1)
    errors = await asyncio.gather(*(turn.step(step, call, each) for each in "ab"), return_exceptions=True)
    for _ in errors:
        await asyncio.to_thread(ended.acquire, timeout=20)
    return " ".join(type(error).__name__ for error in errors)


class Busy(Exception):
    retry_after = 5


def throttled(name):
    if a2ad.current_step().attempt == 1:
        raise Busy
    return record(name)


PATIENT = Step("pay", attempts=2, backoff=0, timeout=30)


async def deadline(turn):
    record("top")
    try:
        return await asyncio.wait_for(turn.step(PATIENT, throttled, "late"), 1.5)
    except asyncio.TimeoutError:
        return "expired"


async def sibling(turn):
    async def work():
        await asyncio.to_thread(time.sleep, 1.5)
        return record("worked")

    record("top")
    return " ".join(await asyncio.gather(turn.step(PATIENT, throttled, "paid"), work()))


async def all_pause(turn):
    async def branch():
        return await turn.step(PATIENT, throttled, "paid")

    record("top")
    return " ".join(await asyncio.gather(turn.step(PATIENT, throttled, "paid"), branch(), branch()))


def plain(turn):
    record("top")
    return turn.step(Step("pay", attempts=2, backoff=0), throttled, "paid")


async def errors(turn):
    def refused():
        headers = HTTPMessage()
        headers["X-Reason"] = "funds"
        raise urllib.error.HTTPError("http://127.0.0.1/", 402, "Pay", headers, io.BufferedReader(io.BytesIO(b"nsf")))

    def unreachable():
        error = urllib.error.URLError(ConnectionRefusedError(111, "refused"))
        error.lock = threading.Lock()
        raise error from KeyError("host")

    seen = []
    try:
        await turn.step("refused", refused)
    except urllib.error.HTTPError as error:
        seen += [str(error), error.reason, error.read().decode(), error.headers["x-reason"], hasattr(error, "other")]
    try:
        await turn.step("unreachable", unreachable)
    except urllib.error.URLError as error:
        seen += [repr(error.reason), repr(error.args[0]), repr(error.__cause__)]
        try:
            error.lock.locked()
        except AttributeError as lost:
            record("replayed" if "was replayed" in str(lost) else lost)
    return twice(turn, seen)


async def references(turn):
    """The branch that is first in the first run is last in the wake."""
    first_is_done = asyncio.Event()

    async def branch(index):
        if index == turn.wakes:
            await first_is_done.wait()
        reference = await turn.step("reference", lambda: uuid.uuid4().hex)
        first_is_done.set()
        return reference

    return twice(turn, await asyncio.gather(branch(0), branch(1)))


async def stuck(turn):
    async def ship():
        print("shipping", a2ad.current_step().idempotency_key)
        await asyncio.Event().wait()

    await turn.step(f"pay {turn.task_id}", str, "paid")
    await turn.step("ship", ship)


async def agent(turn):
    name, *arguments = turn.text.split()
    return await globals()[name](turn, *arguments)


a2ad.run(agent, on_abandon=lambda _, steps: print("abandoned", steps, steps.unfinished))
