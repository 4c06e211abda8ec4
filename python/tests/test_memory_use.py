"""How a worker tells the server that its agent uses the memory."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
from a2ad._agent import runner_for
from a2ad._memory_use import uses_memory
from a2ad._schema import FromWorker
from a2ad._test_server import _Turn
from a2ad._worker import _hello
from a2ad.testing import send

HELPERS = """
import asyncio, contextlib, functools, json

def remember(turn): turn.memory["a"] = 1
def echo(turn): return turn.text
def hiding(function):
    def wrapper(turn): return function(turn)
    return wrapper
class Base:
    def load(self, turn): return turn.memory
"""


@pytest.fixture
def search(monkeypatch):
    def load(name, source):
        module = ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(source, vars(module))
        return module

    load("own_helpers", HELPERS)
    return lambda source: uses_memory(load("own_agent", HELPERS + source).agent)


@pytest.mark.parametrize(
    "source",
    [
        "agent = remember",
        "def agent(turn): turn.memory = {}",
        "def agent(turn): return [turn.memory[key] for key in 'ab']",
        "async def agent(turn): await asyncio.to_thread(remember, turn)",
        "def agent(turn, then=remember): then(turn)",
        "agent = hiding(remember)",
        "agent = functools.cache(remember)",
        "agent = functools.singledispatch(echo)\nagent.register(int, remember)",
        "agent = contextlib.contextmanager(remember)",
        "agent = functools.partial(lambda then, turn: then(turn), remember)",
        "TABLE = {'a': [remember]}\ndef agent(turn): TABLE[turn.text][0](turn)",
        "def agent(turn): globals()[turn.text](turn)",
        "class Agent(Base):\n def __call__(self, turn): self.load(turn)\nagent = Agent()",
        "class Agent:\n def run(self, turn): self.then(turn)\nit = Agent()\nit.then = remember\nagent = it.run",
        "class Chat:\n @property\n def past(self): return self.turn.memory\ndef agent(turn): Chat(turn).past",
        "del remember\nimport own_helpers\ndef agent(turn): own_helpers.remember(turn)",
        "del remember\ndef agent(turn):\n from own_helpers import remember\n remember(turn)",
        "ROWS = [[[n] for n in range(300)] for _ in range(300)]\ndef agent(turn): remember(turn), ROWS",
    ],
)
def test_a_use_is_found_wherever_the_agent_can_reach_it(search, source):
    assert search(source)


@pytest.mark.parametrize(
    "source",
    [
        "agent = hiding(echo)",
        "import own_helpers\ndef agent(turn): own_helpers.echo(turn)",
        "import a2ad\ndef agent(turn): return isinstance(turn, a2ad.Turn) and json.dumps('memory')",
        "memory = {}\ndef agent(turn): return memory, agent",
        "class Agent:\n def __call__(self, turn): self.memory.append(turn.text)\nagent = Agent()",
        "class Lazy:\n __slots__ = ()\n def __getattr__(self, name): 1 / 0\nit = Lazy()\ndef agent(turn): it",
    ],
)
def test_other_code_is_no_use_of_the_memory(search, source):
    assert not search(source)


def test_the_hello_says_so_either_way_and_an_executor_has_no_memory():
    class Executor:
        async def execute(self, context, queue):
            return context.memory

        async def cancel(self, context, queue):
            pass

    agents = [lambda turn: turn.memory, lambda turn: None, Executor()]
    hellos = [FromWorker.FromString(_hello(it, runner_for(it), "", 1, None, False, None)).hello for it in agents]
    assert all(hello.HasField("uses_memory") for hello in hellos)
    assert [hello.uses_memory for hello in hellos] == [True, False, False]


def test_the_first_look_is_reported_once_from_any_thread(monkeypatch):
    def agent(turn):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda key: turn.memory.update({key: 1}), "abcdefgh"))

    reports = []
    apply = _Turn._apply
    monkeypatch.setattr(_Turn, "_apply", lambda turn, report: (reports.append(report), apply(turn, report)))
    assert sorted(send(agent, "hi").memory) == list("abcdefgh")
    assert [report.reads_memory for report in reports] == [True, False, False]
