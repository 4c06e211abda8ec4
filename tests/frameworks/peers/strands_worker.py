import a2ad
from strands import Agent, tool
from strands.models.openai import OpenAIModel
from strands.multiagent.a2a.executor import StrandsA2AExecutor

import tools


@tool(context=True)
def delete_file(name: str, tool_context) -> str:
    """Delete a file, if the user agrees."""
    return tools.delete_file(name) if tool_context.interrupt("approval", reason=f"Delete {name}?") else "Refused"


def assistant(_context_id):
    return Agent(OpenAIModel(model_id="gpt-4o"), tools=[tool(tools.get_weather), delete_file])


if __name__ == "__main__":
    a2ad.run(StrandsA2AExecutor(agent_factory=assistant))
