"""Runs the Python in README.md and docs/.

A `python` block is a whole program, run in an empty folder with QUEUETY_DSN set to an empty database.
If it defines tests, pytest runs it. A `py` block is a fragment, and is only compiled.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support import EXECUTABLE, ROOT


def blocks(language):
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text("utf-8")
        for match in re.finditer(rf"^( *)```{language}\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, match.start()) + 1
            yield pytest.param(textwrap.dedent(match[2]), id=f"{page.name}:{line}")


@pytest.mark.parametrize("code", list(blocks("python")))
def test_program_runs(code, empty_database, tmp_path):
    (tmp_path / "block.py").write_text(code, "utf-8")
    runner = ["-m", "pytest", "-q"] if re.search(r"^(async )?def test_", code, re.MULTILINE) else []
    path = os.pathsep.join([os.path.dirname(EXECUTABLE), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, *runner, "block.py"],
        cwd=tmp_path,
        env=os.environ | {"QUEUETY_DSN": empty_database, "PATH": path},
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("code", list(blocks("py")))
def test_fragment_compiles(code):
    assert compile(code, "fragment", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
