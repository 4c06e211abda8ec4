"""The two places in which an agent runs, behind one interface, so that a test of its behaviour runs in both.

As a script, it runs an agent of one of the files in `agents` as a worker.
"""

import contextlib
import contextvars
import importlib.util
import json
import re
import shlex
import sqlite3
import sys
from unittest import mock

import a2ad
import a2ad.testing

from support import AGENTS, state, wait_for


def load(script):
    """Imports a file of agents afresh, without letting it start a worker."""
    name = f"agents_{script.removesuffix('.py')}"
    spec = importlib.util.spec_from_file_location(name, AGENTS / script)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with mock.patch("a2ad.run"):
        spec.loader.exec_module(module)
    getattr(module, "set_up_context", lambda: None)()
    return module


class OnServer:
    """The binary with default settings, whose agent may call a copy of itself named `self`."""

    def __init__(self, serve, folder, script, agent="agent", slots=64, overlap=""):
        worker = json.dumps(shlex.join([sys.executable, __file__, script, agent, str(slots), overlap]))
        settings = f'worker = {worker}\ncalls = ["self"]\n'
        (folder / "a2ad.toml").write_text(f"{settings}[agents.self]\n{settings}[limits.bank]\nconcurrency = 1\n")
        self.server = serve("--config", "a2ad.toml")
        self._store = folder / "a2ad.db"

    def send(self, words, *parts, answering=None, caller="alice"):
        """Sends a message in the one context, and returns the task or the reply."""
        ids = {"taskId": answering["id"]} if answering else {}
        sent = self.server.send(words, parts=parts, contextId="c", caller=caller, **ids)
        # An approver is not shown what follows the answer.
        return self._settled_after(answering) if answering and caller != "alice" and "id" in sent else sent

    def refuses(self, words, *parts, answering, caller="alice"):
        """Says whether an answer is refused, and leaves the question open."""
        error = self.send(words, *parts, answering=answering, caller=caller)
        return 400 <= error.get("code", 0) < 500 and self.server.task(answering["id"])["status"] == answering["status"]

    def expire(self, asking):
        return self._settled_after(asking)

    def _settled_after(self, asking):
        """Returns the task once it has left this question behind, and has ended or asks again."""

        def settled():
            task = self.server.task(asking["id"])
            return task["status"] != asking["status"] and state(task) not in ("SUBMITTED", "WORKING") and task

        return wait_for(settled)

    def wait_for_log(self, pattern):
        self.server.wait_for_log(pattern)

    def usage(self):
        """Stops the server, in order to read its store."""
        self.server.kill()
        with contextlib.closing(sqlite3.connect(self._store)) as store:
            rows = store.execute("SELECT model, sum(input_tokens), sum(output_tokens) FROM usage GROUP BY model")
            return {model: {"input_tokens": read, "output_tokens": written} for model, read, written in rows}


class InProcess:
    def __init__(self, caplog, script, agent="agent", slots=64):
        self._caplog = caplog
        self._context = contextvars.Context()
        self._agent = getattr(self._context.run(load, script), agent)
        self._last = None

    def send(self, words, *parts, answering=None, caller="alice"):
        after = self._last
        if after and not answering and after.state in ("TASK_STATE_INPUT_REQUIRED", "TASK_STATE_AUTH_REQUIRED"):
            # `after` would answer the question, and this message is to begin another task.
            after = None
        message = {"parts": [{"text": words}, *parts]}
        options = {"after": after, "agents": {"self": self._agent}, "raise_errors": False, "caller": f"key:{caller}"}
        self._last = self._context.run(a2ad.testing.send, self._agent, message, **options)
        return self._last.task or self._last.message

    def refuses(self, words, *parts, answering, caller="alice"):
        try:
            self.send(words, *parts, answering=answering, caller=caller)
        except (PermissionError, ValueError):
            return True
        return False

    def expire(self, asking):
        self._last = self._context.run(a2ad.testing.expire, self._agent, after=self._last, raise_errors=False)
        return self._last.task

    def wait_for_log(self, pattern):
        errors = "\n".join(f"{type(error).__name__}: {error}" for error in self._last.errors)
        assert re.search(pattern, self._caplog.text + errors)

    def usage(self):
        return self._last.usage


if __name__ == "__main__":
    a2ad.run(getattr(load(sys.argv[1]), sys.argv[2]), slots=int(sys.argv[3]), overlap=sys.argv[4] or None)
