"""Runs the Python in README.md and docs/, and the programs of the released manual.

A `python` block is a whole program, run in an empty folder with QUEUETY_DSN set to an empty database.
If it defines tests, pytest runs it. A `py` block is a fragment, and is only compiled here.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.releases import NO_HISTORY, RELEASED_COMMIT, git, has_history
from tests.support import EXECUTABLE, ROOT


def blocks(language):
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        yield from blocks_in(page.name, page.read_text("utf-8"), language)


def blocks_in(name, text, language):
    for match in re.finditer(rf"^( *)```{language}\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL):
        line = text.count("\n", 0, match.start()) + 1
        yield pytest.param(textwrap.dedent(match[2]), id=f"{name}:{line}")


def released_programs():
    """Those that the manual no longer has word for word, since the others are run anyway."""
    if not has_history():
        yield pytest.param("", id="released", marks=pytest.mark.skip(reason=NO_HISTORY))
        return
    current = [block.values for block in blocks("python")]
    for page in git("ls-tree", "-r", "--name-only", RELEASED_COMMIT, "README.md", "docs").decode().split():
        if page.endswith(".md"):
            text = git("show", f"{RELEASED_COMMIT}:{page}").decode()
            yield from (block for block in blocks_in(f"released-{page}", text, "python") if block.values not in current)


@pytest.mark.parametrize("code", [*blocks("python"), *released_programs()])
def test_program_runs(code, users_database, tmp_path):
    (tmp_path / "block.py").write_text(code, "utf-8")
    runner = ["-m", "pytest", "-q"] if re.search(r"^(async )?def test_", code, re.MULTILINE) else []
    path = os.pathsep.join([os.path.dirname(EXECUTABLE), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, *runner, "block.py"],
        cwd=tmp_path,
        env=os.environ | {"QUEUETY_DSN": users_database, "PATH": path},
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("code", list(blocks("py")))
def test_fragment_compiles(code):
    assert compile(code, "fragment", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def check_types(folder, *files):
    """Run `mypy --strict` as a user would: in their own folder, without this project's settings."""
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *files]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_readmes_example_passes_mypy_strict(tmp_path):
    (example,) = blocks_in("README.md", (ROOT / "README.md").read_text("utf-8"), "python")
    (tmp_path / "jobs.py").write_text(example.values[0], "utf-8")
    check_types(tmp_path, "jobs.py")
