"""The checked-in schema, and the manual's examples."""

import datetime
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import a2ad

from support import ROOT, output

MANUAL = (ROOT / "docs/python.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def test_the_schema_is_current():
    script = runpy.run_path(str(ROOT / "python/compile_schema.py"))
    assert script["OUTPUT"].read_bytes() == script["compile_schema"](), "run python/compile_schema.py"


def test_the_manuals_first_example_runs_as_printed(serve, tmp_path):
    assert EXAMPLES[0] == (ROOT / "examples/shout.py").read_text()
    (tmp_path / "shout.py").write_text(EXAMPLES[0])
    flags = shlex.split(re.search(r"^a2ad serve (.*)", MANUAL, re.MULTILINE)[1])
    server = serve(*flags, env={"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    assert output(server.send("hi")) == ["HI"]


def test_the_manuals_test_passes():
    names = {"a2ad": a2ad}
    exec("".join(example for example in EXAMPLES if "count" in example), names)
    names["test_count"]()


def test_the_manuals_approval_passes_its_test():
    names = {"a2ad": a2ad, "datetime": datetime}
    exec("".join(example for example in EXAMPLES if "refund" in example), names)
    names["test_refund"]()
