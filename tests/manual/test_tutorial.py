"""Follows the tutorial as a reader would, against the mock CRM."""

import os
import re
import shlex
import subprocess
import sys

from examples.mock_crm import MockCrm
from tests.support import EXECUTABLE, ROOT

from .test_docs import check_types

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)


def with_definitions(module, addition):
    """A class that the reader is given again replaces the earlier one."""
    for name in re.findall(r"^class (\w+)", addition, re.MULTILINE):
        module = re.sub(rf"^class {name}\b.*?(?=^\S|\Z)", "", module, flags=re.MULTILINE | re.DOTALL)
    return f"{module}\n\n{addition}"


def test_each_section_prints_what_the_tutorial_says(users_database, tmp_path):
    def run(*command):
        environment = os.environ | {"QUEUETY_DSN": users_database}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    jobs = printed = ""
    with MockCrm() as crm:
        for language, text in BLOCKS:
            if text.startswith("# jobs.py"):
                jobs = with_definitions(jobs, text.replace("http://127.0.0.1:8100", crm.url).replace('"embedded"', ""))
                (tmp_path / "jobs.py").write_text(jobs, "utf-8")
            elif text.startswith("# run.py"):
                (tmp_path / "run.py").write_text(text, "utf-8")
                printed = run(sys.executable, "run.py")
            elif text.startswith("GET "):
                served = [r for r in crm.requests if r.shop == 3 and r.status != 429]
                assert [f"GET /shops/3/contacts?page={r.page} {r.status}" for r in served] == text.splitlines()
            elif text.startswith("queuety-async"):
                printed = "".join(run(EXECUTABLE, *shlex.split(line)[1:]) for line in text.splitlines())
            elif language != "sh":
                assert printed == text
    assert "sync:3" in printed
    check_types(tmp_path, "jobs.py", "run.py")
