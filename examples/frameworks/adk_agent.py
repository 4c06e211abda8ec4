"""A Google ADK agent that streams its answer, and remembers the conversation through a restart.

It takes any endpoint that has OpenAI's chat completions:

    export OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=unused OPENAI_MODEL=my-model
    a2ad serve --worker 'python examples/frameworks/adk_agent.py'
"""

import os

import a2ad
from google.adk.agents import Agent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.events import Event
from google.adk.integrations.openai import OpenAILlm
from google.adk.runners import InMemoryRunner
from google.genai.types import UserContent

agent = Agent(name="assistant", model=OpenAILlm(model=os.environ["OPENAI_MODEL"]), instruction="Be brief.")
streaming = RunConfig(streaming_mode=StreamingMode.SSE)


async def chat(turn: a2ad.Turn) -> None:
    # The session lasts for one turn. Its events rebuild it, state included, for the next.
    runner = InMemoryRunner(agent)
    sessions = runner.session_service
    session = await sessions.create_session(app_name=runner.app_name, user_id="user")
    for saved in turn.memory.get("events", []):
        await sessions.append_event(session, Event.model_validate(saved))

    message = UserContent(turn.text)
    async for event in runner.run_async(
        user_id="user", session_id=session.id, new_message=message, run_config=streaming
    ):
        if event.partial and event.content:
            await turn.write("".join(part.text or "" for part in event.content.parts or [] if not part.thought))

    ended = await sessions.get_session(app_name=runner.app_name, user_id="user", session_id=session.id)
    assert ended
    turn.memory["events"] = [event.model_dump(mode="json", exclude_none=True) for event in ended.events]


if __name__ == "__main__":
    a2ad.run(chat)
