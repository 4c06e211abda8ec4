"""A Pydantic AI agent that streams its answer, and remembers the conversation through a restart.

It takes any endpoint that has OpenAI's chat completions:

    export OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=unused OPENAI_MODEL=my-model
    a2ad serve --worker 'python examples/frameworks/pydantic_ai_agent.py'
"""

import os

import a2ad
from pydantic_ai import Agent, ModelMessagesTypeAdapter

agent = Agent(f"openai-chat:{os.environ['OPENAI_MODEL']}", instructions="Be brief.")


async def chat(turn: a2ad.Turn) -> None:
    history = ModelMessagesTypeAdapter.validate_python(turn.memory.get("messages", []))
    async with agent.run_stream(turn.text, message_history=history) as result:
        async for text in result.stream_text(delta=True, debounce_by=None):
            await turn.write(text)
    turn.memory["messages"] = ModelMessagesTypeAdapter.dump_python(result.all_messages(), mode="json")


if __name__ == "__main__":
    a2ad.run(chat)
