import httpx
from a2a.client import A2ACardResolver
from a2a.types import CancelTaskRequest, TaskState
from agent_framework import Agent
from agent_framework.a2a import A2AAgent
from agent_framework.openai import OpenAIChatCompletionClient

from driver import serve_scenarios


async def chat(url, *texts):
    async with A2AAgent(url=url) as remote:
        session = remote.create_session()
        for text in texts:
            yield (await remote.run(text, session=session)).text


async def stream(url, text):
    # Given only a URL, the framework assumes a card that does not stream.
    async with httpx.AsyncClient() as http:
        card = await A2ACardResolver(http, url).get_agent_card()
    async with A2AAgent(agent_card=card) as remote:
        async for update in remote.run(text, stream=True):
            yield update.text


async def delegate(url, text):
    async with A2AAgent(name="remote", url=url) as remote:
        yield (await Agent(OpenAIChatCompletionClient(model="gpt-4o"), tools=[remote.as_tool()]).run(text)).text


async def cancel(url, text):
    async with A2AAgent(url=url) as remote:
        started = await remote.run(text, background=True)
        task = await remote.client.cancel_task(CancelTaskRequest(id=started.continuation_token["task_id"]))
        yield TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


async def relay(url, text):
    """Pass one answer on as the next message, as a chain of agents does."""
    async with A2AAgent(url=url) as remote:
        [answer] = (await remote.run(text)).messages
        yield (await remote.run(answer)).text


serve_scenarios(chat, stream, delegate, cancel, relay)
