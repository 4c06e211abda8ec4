"""Runs conversations with executor.py through the request handler of the SDK's own server, and prints their results."""

import asyncio
import json
import sys
import uuid

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.utils import errors
from executor import IS_V1, Executor, background, text_of, text_part

ProtocolError = errors.A2AError if IS_V1 else errors.ServerError


def request(text, ids):
    role = types.Role.ROLE_USER if IS_V1 else types.Role.user
    message = types.Message(message_id=str(uuid.uuid4()), role=role, parts=[text_part(text)], **ids)
    return (types.SendMessageRequest if IS_V1 else types.MessageSendParams)(message=message)


def state_of(task):
    state = task.status.state
    return types.TaskState.Name(state).removeprefix("TASK_STATE_") if IS_V1 else state.name.upper()


async def converse(texts):
    """The messages are streamed, since a stream ends only when all of its turn's events are stored."""
    store = InMemoryTaskStore()
    card = {"agent_card": types.AgentCard(capabilities={"streaming": True})} if IS_V1 else {}
    handler = DefaultRequestHandler(Executor(), store, **card)
    context = ServerCallContext()
    ids = {}
    error = None
    for text in texts:
        try:
            events = [event async for event in handler.on_message_send_stream(request(text, ids), context)]
            ids = ids or {"task_id": events[0].id, "context_id": events[0].context_id}
        except ProtocolError as raised:
            error = [errors.JSON_RPC_ERROR_CODE_MAP[type(raised)] if IS_V1 else raised.error.code, str(raised)]
    if not ids:
        return {"error": error}
    await asyncio.gather(*background)
    while IS_V1 and state_of(await store.get(ids["task_id"], context)) == "WORKING":
        await asyncio.sleep(0.01)
    task = await store.get(ids["task_id"], context)
    artifacts = [[artifact.name or "", text_of(artifact)] for artifact in task.artifacts or ()]
    return {"error": error, "state": state_of(task), "artifacts": artifacts}


async def main():
    print(json.dumps([await converse(texts) for texts in json.loads(sys.argv[1])]))


if __name__ == "__main__":
    asyncio.run(main())
