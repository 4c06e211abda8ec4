"""A Strands agent that streams its answer, and remembers the conversation through a restart.

It takes any endpoint that has OpenAI's chat completions:

    export OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=unused OPENAI_MODEL=my-model
    a2ad serve --worker 'python examples/frameworks/strands_agent.py'
"""

import os

import a2ad
from strands import Agent
from strands.models.openai import OpenAIModel

model = OpenAIModel(model_id=os.environ["OPENAI_MODEL"])


async def chat(turn: a2ad.Turn) -> None:
    # The default callback handler would print every token.
    agent = Agent(model, messages=turn.memory.get("messages"), system_prompt="Be brief.", callback_handler=None)
    async for event in agent.stream_async(turn.text):
        if "data" in event:
            await turn.write(event["data"])
    turn.memory["messages"] = agent.messages


if __name__ == "__main__":
    a2ad.run(chat)
