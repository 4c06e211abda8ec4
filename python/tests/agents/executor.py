"""An executor for whichever line of the official SDK is installed."""

import asyncio
import json
import os
from pathlib import Path

import a2ad
from a2a import types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater
from a2a.utils import errors

IS_V1 = hasattr(types.Task, "DESCRIPTOR")
INPUT_REQUIRED = types.TaskState.TASK_STATE_INPUT_REQUIRED if IS_V1 else types.TaskState.input_required

# This is in the form of 0.3, with each field that 1.0 has dropped or changed.
CARD = {
    "name": "Executor",
    "url": "http://localhost:9999/",
    "protocolVersion": "0.3.0",
    "preferred_transport": "JSONRPC",
    "additionalInterfaces": [{"url": "http://localhost:9999/", "transport": "JSONRPC"}],
    "supportsAuthenticatedExtendedCard": False,
    "security": [{"key": []}],
    "securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}},
    "iconUrl": None,
    "capabilities": {"stateTransitionHistory": True, "extensions": [{"uri": "urn:example:loud"}]},
    "skills": [{"id": "echo", "name": "Echo", "description": "Echoes", "tags": ["a"], "security": [{"key": []}]}],
}

background = set()
stored = []


def text_part(text):
    return types.Part(text=text) if IS_V1 else types.Part(root=types.TextPart(text=text))


def new_task(context):
    state = types.TaskState.TASK_STATE_SUBMITTED if IS_V1 else types.TaskState.submitted
    status = types.TaskStatus(state=state)
    return types.Task(id=context.task_id, context_id=context.context_id, status=status, history=[context.message])


def text_of(holder):
    return "".join(getattr(part, "root", part).text for part in holder.parts) if holder else ""


def protocol_error(name, text):
    return getattr(errors, name)(text) if IS_V1 else errors.ServerError(getattr(types, name)(message=text))


async def deliver(updater, word):
    await asyncio.sleep(0.05)
    if word == "later nothing":
        raise KeyError("broke at once")
    await updater.add_artifact([text_part("late")])
    if word == "later crash":
        raise KeyError("broke midway")
    if word == "later ask":
        await updater.requires_input(updater.new_agent_message([text_part("Which?")]))
    if word == "later complete":
        await updater.complete()


async def deliver_after_question(updater, word):
    if word == "asked, stuck":
        await wait_for_file("go")
    else:
        await asyncio.sleep(1.2 if word == "asked, slow" else 0.05)
    await updater.add_artifact([text_part("late")])
    print("delivered")
    if word == "asked, crash":
        raise KeyError("broke midway")
    if word == "asked, complete":
        await updater.complete()


def start(work):
    task = asyncio.create_task(work)
    background.add(task)
    task.add_done_callback(background.discard)


async def run_case(word, updater):
    """Does things that the SDK's own server allows. Returns false if the word names none of them."""
    if word == "empty status":
        await updater.start_work(updater.new_agent_message([]))
        await updater.requires_input(updater.new_agent_message([]))
    elif word == "empty chunks":
        await updater.add_artifact([], artifact_id="a", name="story")
        await updater.add_artifact([text_part("once")], artifact_id="a", append=True)
        await updater.add_artifact([], artifact_id="a", append=True)
        await updater.add_artifact([], artifact_id="a", append=True, last_chunk=True)
        await updater.add_artifact([], name="blank")
        await updater.complete(updater.new_agent_message([]))
    elif word == "refuse late":
        raise protocol_error("UnsupportedOperationError", "not on Sundays")
    elif word == "ask and draft":
        await updater.requires_input(updater.new_agent_message([text_part("Which?")]))
        await asyncio.sleep(0.05)
        await updater.add_artifact([text_part("draft")])
    elif word == "ask and linger":
        await updater.update_status(INPUT_REQUIRED, final=True)
        await asyncio.Event().wait()
    elif word == "complete and add":
        await updater.complete()
        await updater.add_artifact([text_part("too late")])
    elif word == "exit":
        os._exit(1)
    elif word == "exit once":
        if not Path("exited").exists():
            Path("exited").touch()
            os._exit(1)
        await updater.complete()
    elif word == "pending":
        await updater.start_work(updater.new_agent_message([text_part("at the bank")]))
    elif word == "no state":
        await updater.add_artifact([text_part("all")])
        updater.cycle = updater
    elif word.startswith("later"):
        start(deliver(updater, word))
    elif word.startswith("asked"):
        await updater.requires_input(updater.new_agent_message([text_part("Which?")]))
        start(deliver_after_question(updater, word))
    elif word == "sign in":
        await updater.requires_auth(updater.new_agent_message([text_part("Sign in")]))
        start(deliver(updater, "later complete"))
    elif word == "ask and store":
        await updater.requires_input(updater.new_agent_message([text_part("Which?")]))
        stored.append(updater)
    elif word == "ask beside other work":
        await updater.requires_input(updater.new_agent_message([text_part("Which?")]))
        start(asyncio.Event().wait())
    elif word == "use the stored queue":
        await stored.pop().add_artifact([text_part("late")])
        await updater.complete()
    elif word == "flood the stored queue":
        for _ in range(17):
            await stored[-1].add_artifact([text_part("x" * (1 << 20))])
        await updater.complete()
    elif word == "die once":
        await updater.add_artifact([text_part("one")])
        if not Path("died").exists():
            await updater.add_artifact([text_part("two")])
            await wait_for_file("died")
            os._exit(1)
        await updater.complete()
    else:
        return False
    return True


async def wait_for_file(name):
    while not Path(name).exists():
        await asyncio.sleep(0.01)


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        word = context.get_user_input()
        if word == "describe":
            seen = {
                "user": context.call_context.user.user_name,
                "metadata": context.metadata,
                "related": [task.id for task in context.related_tasks],
                "modes": list(context.configuration.accepted_output_modes),
                "extensions": list(context.requested_extensions),
            }
            await event_queue.enqueue_event(updater.new_agent_message([text_part(json.dumps(seen))]))
            return
        if word == "say nothing":
            return
        if word == "refuse":
            raise protocol_error("InvalidParamsError", "city is required")
        if word == "resume":
            task = context.current_task
            seen = [task.status.state == INPUT_REQUIRED, text_of(task.status.message), *map(text_of, task.history)]
            await updater.add_artifact([text_part(json.dumps(seen))])
            await updater.complete()
            return
        await event_queue.enqueue_event(context.current_task or new_task(context))
        if word == "leave it":
            return
        await updater.start_work()
        if await run_case(word, updater):
            return
        if word == "crash":
            raise KeyError("a secret")
        if word == "hold":
            try:
                print("holding")
                await asyncio.Event().wait()
            finally:
                print("execute ended")
        if word == "ask":
            await updater.add_artifact([text_part("draft")], artifact_id="draft")
            await updater.requires_input(updater.new_agent_message([text_part("Which?")]))
            return
        await updater.add_artifact(list(context.message.parts), artifact_id="echo", metadata={"n": 1})
        await updater.add_artifact([text_part("!")], artifact_id="echo", append=True, last_chunk=True)
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.current_task.id, context.context_id).cancel()
        print("cancel was called")


if __name__ == "__main__":
    a2ad.run(Executor(), card=CARD, resumable=bool(os.environ.get("RESUMABLE")))
