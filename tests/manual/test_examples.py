"""The examples, and the package as it is installed, run the way a user would run them."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT


def run(*command, **options):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_shows_turns_refusals_order_and_steps():
    output = run("examples/demo.py", cwd=ROOT)
    assert re.findall(r"(\d+) pages, done after", output) == ["3", "30", "30", "30"]
    assert output.count("and then all 10 pages came") == 2
    assert "Attempts spent on that: 0." in output
    assert "The webhook got: created, paid, shipped." in output
    assert re.search(r"All 20 pages are in. Pages fetched twice: [01]\.", output)


def test_a_built_wheel_dispatches_and_drains_outside_the_checkout(tmp_path):
    run("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/queuety_async/py.typed").exists()
    shutil.copy(ROOT / "examples/jobs.py", tmp_path)
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site"), "QUEUETY_DSN": "embedded"}}
    assert str(tmp_path) in run("-c", "import queuety_async; print(queuety_async.__file__)", **there)
    assert run("jobs.py", **there) == "Dispatched job 1\n"
    assert run("-m", "queuety_async", "worker", "--drain", **there) == "Hello, world!\n"
