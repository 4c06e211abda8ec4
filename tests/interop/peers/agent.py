"""An agent on the official Python SDK: BINDING streaming|polling HTTP_PORT GRPC_PORT.

It acts on the first word of a message, as agent.mjs does:

    say TEXT      a direct reply
    ask, auth     waits; the next message is echoed
    fail, reject  ends so
    count FILE    appends 0, 1, 2... to the artifact `out` until FILE exists
    otherwise     echoes the message's parts as the artifact `out`

Each task starts with the artifact `seen`, which tells the tests what reached this side.
"""

import asyncio
import os
import sys

import grpc
import uvicorn
from a2a import helpers, types
from a2a.server import routes
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from starlette.applications import Starlette


def seen(context):
    state = context.call_context.state
    headers = state.get("headers") or dict(state["grpc_context"].invocation_metadata())
    return {
        "taskId": context.task_id,
        "contextId": context.context_id,
        "references": list(context.message.reference_task_ids),
        "headers": {name: headers.get(name, "") for name in ("authorization", "x-api-key", "traceparent")},
    }


class Agent(AgentExecutor):
    async def execute(self, context, event_queue):
        command, _, argument = context.get_user_input().partition(" ")
        if command == "say":
            await event_queue.enqueue_event(helpers.new_text_message(argument, context_id=context.context_id))
            return

        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if not context.current_task:
            await event_queue.enqueue_event(helpers.new_task_from_user_message(context.message))
            await task.add_artifact([helpers.new_data_part(seen(context))], "seen")
        await task.start_work()

        endings = {"ask": task.requires_input, "auth": task.requires_auth, "fail": task.failed, "reject": task.reject}
        if command in endings:
            await endings[command](task.new_agent_message([types.Part(text=f"because of {command}")]))
            return
        if command == "count":
            for number in range(3000):
                await task.add_artifact([types.Part(text=f"{number} ")], "out", append=number > 0)
                await asyncio.sleep(0.02)
                if os.path.exists(argument):
                    break
        else:
            await task.add_artifact(list(context.message.parts), "out", name="echo")
        await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def main(binding, mode, http_port, grpc_port):
    url = {
        "GRPC": f"127.0.0.1:{grpc_port}",
        "JSONRPC": f"http://127.0.0.1:{http_port}/rpc",
        "HTTP+JSON": f"http://127.0.0.1:{http_port}/rest",
    }[binding]
    card = types.AgentCard(
        name="SDK agent",
        description="Does as it is told",
        version="1",
        supported_interfaces=[{"url": url, "protocol_binding": binding, "protocol_version": "1.0"}],
        capabilities={"streaming": mode == "streaming"},
        default_input_modes=["*/*"],
        default_output_modes=["text/plain", "image/png"],
        skills=[{"id": "obey", "name": "Obey", "description": "Follows a command", "tags": ["test"]}],
    )
    handler = DefaultRequestHandler(Agent(), InMemoryTaskStore(), card)

    grpc_server = grpc.aio.server()
    add_A2AServiceServicer_to_server(GrpcHandler(handler), grpc_server)
    grpc_server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    await grpc_server.start()

    # The SDK ends its REST routes with a catch-all for tenants, which would hide the second prefix.
    rest = [
        route
        for prefix in ("/rest", "/inspect")
        for route in routes.create_rest_routes(handler, path_prefix=prefix)
        if route.path.startswith(prefix)
    ]
    app = Starlette(
        routes=[*routes.create_agent_card_routes(card), *routes.create_jsonrpc_routes(handler, "/rpc"), *rest]
    )
    await uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=int(http_port), log_level="warning")).serve()


asyncio.run(main(*sys.argv[1:]))
