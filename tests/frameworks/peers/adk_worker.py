import sys

import a2ad
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.agents import Agent
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool

from tools import delete_file, get_weather

tools = [get_weather, FunctionTool(delete_file, require_confirmation=True)]
agent = Agent(name="assistant", model=LiteLlm("openai/gpt-4o"), tools=tools)

if __name__ == "__main__":
    a2ad.run(A2aAgentExecutor(runner=InMemoryRunner(agent), force_new_version="--new-version" in sys.argv))
