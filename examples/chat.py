#!/usr/bin/env python3
"""A chat with any OpenAI-compatible endpoint, as one durable task.

    export OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_MODEL=my-model  # and OPENAI_API_KEY, if needed
    a2ad serve --exec-json 'python3 examples/chat.py'

Each reply streams into an artifact of its own, and then the task waits for input.
Send the next message with the task's id to go on, or `/bye` to complete the task.
"""

import json
import os
import sys
import urllib.request
from collections.abc import Iterator

Conversation = list[dict[str, str]]


def emit(**line: object) -> None:
    print(json.dumps(line), flush=True)


def complete(conversation: Conversation) -> Iterator[str]:
    """Yield the model's reply piece by piece. Raising fails the task, with the cause in a2ad's log."""
    body = {"model": os.environ["OPENAI_MODEL"], "messages": conversation, "stream": True}
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions",
        data=json.dumps(body).encode(),
        headers={"Content-Type": "application/json"},
    )
    if key := os.environ.get("OPENAI_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    with urllib.request.urlopen(request, timeout=120) as response:
        for line in response:
            if not line.startswith(b"data:"):
                continue
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                return
            event = json.loads(data)
            if "error" in event:
                raise RuntimeError(event["error"])
            for choice in event.get("choices", []):
                if piece := choice.get("delta", {}).get("content"):
                    yield piece
                if choice.get("finish_reason"):
                    return
    raise RuntimeError("the endpoint hung up in the middle of its reply")


def main() -> None:
    turn = json.loads(sys.stdin.readline())
    text = "\n".join(part["text"] for part in turn["message"]["parts"] if "text" in part)
    emit(statusUpdate={"status": {"state": "TASK_STATE_WORKING"}})
    if text == "/bye":
        return

    conversation: Conversation = [*(turn.get("checkpoint") or []), {"role": "user", "content": text}]
    artifact_id = f"reply-{len(conversation) // 2 + 1}-{turn['taskId']}"
    reply = ""
    for piece in complete(conversation):
        # The first piece replaces whatever an interrupted attempt left behind.
        artifact = {"artifactId": artifact_id, "parts": [{"text": piece}]}
        emit(artifactUpdate={"artifact": artifact, "append": bool(reply)})
        reply += piece

    emit(
        statusUpdate={"status": {"state": "TASK_STATE_INPUT_REQUIRED", "message": {"parts": [{"text": reply}]}}},
        checkpoint=[*conversation, {"role": "assistant", "content": reply}],
    )


if __name__ == "__main__":
    main()
