"""What a step stores of its arguments, its result and its error."""

import asyncio
import enum
import functools
import json
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

import a2ad
import httpx
import pydantic
import pytest
from a2ad._attempt import Attempt
from a2ad._callee import Callee
from a2ad._identity import Identity, Repeats, Surroundings
from a2ad._lifetimes import LongLived
from a2ad._step import retry_after
from a2ad._step_input import describe_input
from a2ad._test_server import _Turn
from a2ad.testing import send

T = TypeVar("T")


class Colour(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    colour: Colour


@dataclass(frozen=True, slots=True)
class Money:
    cents: int

    def __post_init__(self):
        object.__setattr__(self, "cents", self.cents * 100)


@dataclass
class Box(Generic[T]):
    content: T
    inner: "Box[T] | None" = None


@dataclass
class Crate(Box):
    weight: int = 0


class Totals(TypedDict):
    net: Money


class Account(pydantic.BaseModel, extra="allow"):
    number: int = pydantic.Field(alias="no")
    pin: str = pydantic.Field("", exclude=True)
    site: pydantic.HttpUrl | None = None
    opened: datetime | None = None
    _visits: int = 0

    @pydantic.field_validator("number")
    @classmethod
    def shift(cls, number):
        return number + 1


class Login(pydantic.BaseModel):
    user: str
    password: pydantic.SecretStr


def both_runs(function, *args):
    """Returns the outcomes of a step in its first run and in a wake."""
    outcomes = []

    async def agent(turn):
        try:
            outcomes.append(await turn.step("step", function, *args))
        except (Exception, SystemExit) as error:
            outcomes.append(error)
        return None if turn.wakes else turn.wait(seconds=0)

    send(agent, "hi")
    return outcomes


def returning(value, annotation):
    def function():
        return value

    function.__annotations__["return"] = annotation
    return function


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        ([date(2026, 1, 2), timedelta(-1, 2, 3), Decimal("1.10"), uuid.UUID(int=7), b"\xff", {1, 2}, Path("a")], Any),
        (datetime(2026, 1, 2, tzinfo=timezone(timedelta(hours=2), "EET")).timetz(), None),
        ({"a2ad/object": ["os:system", 1]}, dict),
        (Money(3), Money),
        ({Colour.RED: (Point(1, Colour.RED),)}, "dict[Colour, tuple[Point, ...]]"),
        (Box(Money(1), Box(Money(2))), Box[Money] | None),
        (Crate(1, weight=2), Box),
        ({"net": Money(1)}, Totals),
        ([Money(1), Point(1, Colour.RED), "a"], Sequence[Money | Point | str]),
        (Counter("aab"), Counter[str]),
        ({"cents": 1}, Money),
        ({"a": [1]}, Mapping[str, int]),
        ({"a": 1}, "OnlyForTypeCheckers"),
        ("text", int),
        (1, float),
    ],
)
def test_a_result_comes_back_as_it_was_whatever_its_annotation_says(value, annotation):
    first, again = both_runs(returning(value, annotation))
    assert first == again == value
    assert repr(first) == repr(again) == repr(value)


def test_a_model_keeps_all_that_it_holds_and_is_not_validated_again():
    account = Account(no=1, pin="1234", site="https://example.com/a", note="extra")
    account._visits = 3
    for result in both_runs(returning(account, Account)):
        assert result is not account
        assert result == account
        assert (result.number, result.pin, result.note, result._visits) == (2, "1234", "extra", 3)
        assert result.model_fields_set == account.model_fields_set
    parsed = Account(no=1, opened="2026-01-02T03:04:05+02:00")
    assert both_runs(returning(parsed, Account)) == [parsed] * 2


@pytest.mark.parametrize("slots", [True, False])
def test_an_attrs_class_is_not_converted_again_and_counts_by_its_fields(slots):
    attrs = pytest.importorskip("attrs")

    @attrs.frozen(slots=slots, cache_hash=True)
    class Fee:
        cents: int = attrs.field(converter=lambda units: units * 100)
        _due: tuple[Point, ...] = attrs.Factory(tuple)

    fee = Fee(2, (Point(1, Colour.RED),))
    assert {fee} == set(both_runs(returning(fee, Fee)))
    assert fingerprint(Fee(1)) == fingerprint(Fee(1)) != fingerprint(Fee(2))


def test_classes_are_found_through_strings_partials_and_decorators_even_if_they_are_local():
    @dataclass
    class Local:
        number: int

    def make(number) -> "list[Local]":
        return [Local(number)]

    @functools.wraps(make)
    def decorated(*args):
        return make(*args)

    for function in (functools.partial(decorated, 1), functools.partial(functools.cache(make), 1)):
        assert both_runs(function) == [[Local(1)]] * 2
    assert both_runs(Local, 1) == [Local(1)] * 2


def test_a_field_that_a_deploy_adds_gets_its_default_or_else_ends_the_turn():
    def agent(turn):
        @dataclass
        class Receipt:
            if turn.wakes:
                tip: int = field(default=0) if turn.text == "default" else field()

        def pay() -> Receipt:
            return Receipt()

        try:
            receipt = turn.step("pay", pay)
        except Exception:
            return "taken for a failed payment"
        return str(receipt.tip) if turn.wakes else turn.wait(seconds=0)

    assert send(agent, "default").text == "0"
    with pytest.raises(RuntimeError, match=r"'pay' has finished, but .* field 'tip'"):
        send(agent, "none")


@pytest.mark.parametrize("annotation", [socket.socket, list[httpx.Response], Box[threading.Thread] | None, Login])
def test_an_annotation_that_cannot_be_stored_is_refused_before_the_call(annotation):
    calls = []

    def function() -> annotation:
        calls.append(1)

    assert "was not run" in str(both_runs(function)[0])
    assert not calls


def test_a_secret_is_never_stored():
    first, again = both_runs(lambda: [pydantic.SecretStr("hunter2")])
    assert "[0] has the type SecretStr, which would be stored in the clear" in str(first) == str(again)


def raising(error):
    def function():
        raise error

    return function


def caught(function, *args):
    with pytest.raises(Exception) as info:  # noqa: PT011
        function(*args)
    return info.value


class Picky(Exception):
    def __init__(self, code, *, lock):
        super().__init__(code)
        self.code = code
        self.lock = lock

    def __str__(self):
        return f"locked: {self.lock.locked()}"


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (KeyError(("a", 1)), []),
        (SystemExit(2), ["code"]),
        (caught(open, "/no/such/file"), ["errno", "filename", "strerror"]),
        (ConnectionError("down"), ["errno"]),
        (caught(b"\xff".decode), ["start", "object"]),
        (caught(json.loads, "{"), ["pos", "msg"]),
        (subprocess.CalledProcessError(3, ["ls"], b"out"), ["returncode", "output"]),
        (caught(Account.model_validate, {"no": "x"}), ["title"]),
    ],
)
def test_an_error_comes_back_with_its_class_text_and_attributes(error, attributes):
    first, again = both_runs(raising(error))
    assert first is error
    assert (type(again), str(again), again.args) == (type(error), str(error), error.args)
    assert [getattr(again, name) for name in attributes] == [getattr(error, name) for name in attributes]


def test_an_error_comes_back_without_its_constructor_and_what_cannot_be_stored():
    _, again = both_runs(raising(Picky(402, lock=threading.Lock())))
    assert isinstance(again, Picky)
    assert (str(again), again.code) == ("locked: False", 402)


def test_an_http_error_keeps_its_status():
    response = httpx.Response(402, json={"code": "declined"}, request=httpx.Request("POST", "http://127.0.0.1/"))
    _, again = both_runs(raising(caught(response.raise_for_status)))
    assert type(again) is httpx.HTTPStatusError
    assert (again.response.status_code, again.response.json()) == (402, {"code": "declined"})


@pytest.mark.skipif(sys.version_info < (3, 11), reason="groups came with Python 3.11")
def test_a_group_keeps_its_errors():
    first, again = both_runs(raising(ExceptionGroup("some", [KeyError("a"), ValueError(1)])))  # noqa: F821
    assert repr(again) == repr(first)


def test_an_error_of_a_local_class_is_caught_by_each_runs_own_class():
    def agent(turn):
        class Declined(Exception):
            pass

        errors = {"declined": Declined}
        try:
            turn.step("pay", lambda: raising(errors["declined"]())())
        except Declined:
            return "caught" if turn.wakes == 2 else turn.wait(seconds=0)

    assert send(agent, "hi").text == "caught"


def test_an_error_whose_class_is_gone_is_a_step_error_of_the_nearest_base():
    gone = type("Gone", (LookupError,), {})

    def agent(turn):
        try:
            turn.step("pay", lambda: raising(gone("why"))())
        except LookupError as error:
            gone.__qualname__ = "Renamed"
            return f"{isinstance(error, a2ad.StepError)} {error}" if turn.wakes else turn.wait(seconds=0)

    assert send(agent, "hi").text == "True why"


def test_the_step_that_failed_the_task_is_named_along_the_errors_causes(monkeypatch):
    blamed = []
    report = Attempt.report
    monkeypatch.setattr(Attempt, "report", lambda it, **all: [blamed.append(all.get("failed_step")), report(it, **all)])

    def agent(turn):
        turn.step("fine", int)
        try:
            turn.step("broken", int, "x")
        except ValueError:
            if turn.text == "wrapped":
                raise KeyError from None
        raise KeyError

    for words in ("wrapped", "unrelated"):
        assert send(agent, words, raise_errors=False).state == "TASK_STATE_FAILED"
    assert [number for number in blamed if number is not None] == [2, 0]


def fingerprint(*args, **kwargs):
    return Identity(
        "step", Callee(lambda a=0, b=0: None, args, kwargs), Repeats(), Surroundings((), LongLived(None))
    ).fingerprint


def test_a_fingerprint_goes_by_values():
    cycles = [[], []]
    shared = [1]
    for cycle in cycles:
        cycle.append(cycle)
    for _ in range(80):
        shared = [shared, shared]
    assert fingerprint(1, 2) == fingerprint(b=2, a=1) != fingerprint(2, 1)
    assert fingerprint({"a": {8, 0}, "b": 2}) == fingerprint({"b": 2, "a": {0, 8}})
    assert fingerprint(cycles[0], threading.Lock()) == fingerprint(cycles[1], threading.Lock())
    different = [1, True, "1", b"1", Decimal(1), [1], {1}, {1: 1}, Money(1), Money(2), Colour.RED, 10**5000, shared]
    different += [Account(no=1), Account(no=1, pin="2"), pydantic.SecretStr("a"), pydantic.SecretStr("b"), "\ud83d"]
    assert len(set(map(fingerprint, different))) == len(different)


def test_a_librarys_url_counts_by_its_text_and_does_not_show_its_password():
    assert fingerprint(httpx.URL("a")) == fingerprint(httpx.URL("a")) != fingerprint(httpx.URL("b"))
    assert describe_input(Callee(print, (httpx.URL("http://ann:hunter2@localhost"),), {})) == '{"0":"<URL>"}'


def test_the_input_is_short_json_without_secrets():
    class Client:
        def __init__(self):
            self.region = "eu"
            self.api_key = self._session = "hunter2"

    def pay(document, login, client, amount):
        pass

    arguments = (["x" * 100] * 100_000, Login(user="ann", password="hunter2"), Client())
    shown = describe_input(Callee(pay, arguments, {"amount": Decimal("1.5")}))
    assert len(shown) < 4096
    assert json.loads(shown) | {"document": 0} == {
        "document": 0,
        "login": {"user": "ann", "password": "<SecretStr>"},
        "client": {"region": "eu", "api_key": "<hidden>"},
        "amount": "1.5",
    }


@pytest.mark.parametrize(
    ("make", "seconds"),
    [
        (lambda: {"retry_after": timedelta(minutes=1)}, 60),
        (lambda: {"retry_after": None, "headers": {"Retry-After": "7"}}, 7),
        (lambda: {"response": httpx.Response(429, headers={"retry-after-ms": "5000", "retry-after": "9"})}, 5),
        (lambda: {"headers": {"retry-after": formatdate(time.time() + 100, usegmt=True)}}, 100),
        (lambda: {"headers": {"retry-after": "soon"}, "retry_after": float("nan")}, 0),
    ],
)
def test_an_errors_delay_is_read(make, seconds):
    assert retry_after(SimpleNamespace(**make())) == pytest.approx(seconds, rel=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"name": ""},
        {"key": "é" * 129},
        {"key": 1.5},
        {"attempts": 0},
        {"retry_on": [KeyError]},
        {"retry_on": int},
        {"backoff": -1},
        {"max_backoff": float("nan")},
        {"timeout": 0},
        {"limit": ""},
        {"kind": "other"},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        a2ad.Step(**{"name": "step"} | options)


def test_there_is_no_current_step_outside_one():
    async def agent(turn):
        assert await turn.step("inside", asyncio.to_thread, lambda: a2ad.current_step().name) == "inside"
        a2ad.current_step()

    with pytest.raises(RuntimeError, match="no step is running"):
        send(agent, "hi")


def test_a_server_without_steps_is_refused(monkeypatch):
    monkeypatch.setattr(_Turn, "has_steps", False)
    with pytest.raises(RuntimeError, match="too old to run steps"):
        send(lambda turn: turn.step("pay", str), "hi")


def test_a_list_that_the_agents_closure_holds_may_change_between_runs():
    calls = []

    async def agent(turn):
        counted = await turn.step("count", lambda: len(calls))
        calls.append(counted)
        return None if turn.wakes else turn.wait(seconds=0)

    send(agent, "hi")
    assert calls == [0, 0]


def test_an_error_that_is_its_own_cause_is_stored():
    error = ValueError("again")
    error.__cause__ = error.twin = error
    _, again = both_runs(raising(error))
    assert str(again.__cause__) == str(again.twin) == "again"
