"""What someone else's project meets: the pytest plugin, and the type checker."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

USER_TESTS = """
import pytest
from queuety_async import Job, Queuety, current_job
from queuety_async.testing import drain

pytestmark = pytest.mark.{runner}
app = Queuety()

@app.worker_lifespan
async def hook(app):
    app.state.greeting = "hello"
    yield

class Greet(Job):
    async def handle(self):
        return current_job().app.state.greeting

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.fixture
def queuety_app():
    return app

@pytest.mark.parametrize("again", range(2))
async def test_it(queuety, again):
    ref = await Greet().dispatch(delay=3600)
    await drain(queuety)
    assert (queuety, ref.id, await ref.result()) == (app, 1, "hello")
"""


def run(folder, *arguments, **env):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("runner", "options", "embedded"),
    [("asyncio", [], True), ("asyncio", ["--asyncio-mode=auto"], False), ("anyio", [], False)],
    ids=["strict", "auto", "anyio"],
)
def test_the_fixture_needs_no_set_up_and_ignores_the_real_dsn(tmp_path, dsn, runner, options, embedded):
    (tmp_path / "test_user.py").write_text(USER_TESTS.format(runner=runner))
    env = {"QUEUETY_DSN": f"postgresql:///production?host={tmp_path}", "QUEUETY_TEST_DSN": "" if embedded else dsn}
    done = run(tmp_path, "pytest", f"--basetemp={tmp_path}/temp", *options, **env)
    assert "2 passed" in done.stdout and done.returncode == 0, done.stdout + done.stderr


def test_the_plugin_loads_nothing_in_a_project_that_does_not_use_it(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert 'pytest_queuety_async' in sys.modules\n"
        "    assert not {'queuety_async', 'asyncpg', 'msgspec'} & sys.modules.keys()\n"
    )
    done = run(tmp_path, "pytest")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_project_passes_strict_mypy_and_its_slips_are_caught(tmp_path):
    sample = ROOT / "tests/testing/sample_project"
    for file in [*sample.glob("*.py"), *ROOT.glob("examples/*_app.py")]:
        shutil.copy(file, tmp_path)
    done = run(tmp_path, "mypy", "--strict", f"--cache-dir={ROOT}/.mypy_cache/sample", ".")
    found = re.findall(r"(\w+\.py):(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE)
    lines = enumerate((sample / "slips.py").read_text().splitlines(), 1)
    expected = [("slips.py", str(n), line.split("# error: ")[1]) for n, line in lines if "# error: " in line]
    assert found == expected, done.stdout + done.stderr
