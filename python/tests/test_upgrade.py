"""The steps and the state that release 2 stored."""

import contextlib
import json
import shutil
import sqlite3

from support import ROOT, command

RECORDED = ROOT / "tests" / "formats" / "2"
# This is what release 2's package saved after two steps of a task's first turn.
CHECKPOINT = {"steps": {"charge": {"receipt": "r-1"}, "charge#2": None}, "turn": 1, "state": {"cart": ["sail"]}}


def found(task):
    return task["artifacts"][-1]["parts"][0]["data"]


def test_a_store_of_format_2_keeps_its_steps_and_state(serve, tmp_path):
    shown = json.loads((RECORDED / "sqlite.json").read_text())
    shutil.copy(RECORDED / "sqlite.bin", tmp_path / "a2ad.db")
    with contextlib.closing(sqlite3.connect(tmp_path / "a2ad.db")) as store, store:
        store.execute("UPDATE notes SET body = ? WHERE kind = 1", [json.dumps(CHECKPOINT).encode()])
        # The recorded webhooks name ports that may be anyone's by now.
        store.execute("DELETE FROM hooks")
    server = serve("--worker", command("upgraded.py"), "--max-attempts", "2")

    rerun = server.wait_for_state(shown["running"]["id"], "COMPLETED")
    assert found(rerun) == {"steps": [{"receipt": "r-1"}, None, "shipped"], "state": {"cart": ["sail"]}}
    answered = server.send("this one", taskId=shown["waiting"]["id"])
    assert found(answered) == {"steps": ["charged again", "tipped again", "shipped"], "state": {"cart": ["sail"]}}
