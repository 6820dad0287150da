"""Other releases of the package, to run in subprocesses: the one that has shipped, and made-up next ones."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from .support import ROOT, WorkerProcess, eventually

RELEASED_COMMIT = "6da3607"
NO_HISTORY = f"the released commit {RELEASED_COMMIT} is not in this checkout's git history"


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT)


def has_history():
    command = ["git", "cat-file", "-e", f"{RELEASED_COMMIT}^{{commit}}"]
    return bool(shutil.which("git")) and subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def unpack_released(folder):
    if not has_history():
        pytest.skip(NO_HISTORY)
    subprocess.run(["tar", "-xC", folder], input=git("archive", RELEASED_COMMIT, "queuety_async"), check=True)
    return folder


def make_release(folder, package_version, *, migration=None, edits=()):
    """A copy of this release, with one more migration, and with each `(file, old, new)` of `edits` applied."""
    package = shutil.copytree(ROOT / "queuety_async", folder / "queuety_async")
    (info := folder / f"queuety_async-{package_version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: queuety-async\nVersion: {package_version}\n")
    if migration:
        migrations = package / "postgres/migrations"
        (added := migrations / f"{len(list(migrations.glob('[0-9]*'))) + 1:03}").mkdir()
        (added / "01_change.sql").write_text(migration)
    for name, old, new in edits:
        text = (package / name).read_text("utf-8")
        assert old in text
        (package / name).write_text(text.replace(old, new), "utf-8")
    return folder


class Release:
    """Runs the code in `folder` on a test's schema."""

    def __init__(self, folder, dsn, schema, logs):
        self._folder, self._dsn, self._schema, self._logs = folder, dsn, schema, logs
        self.processes = []

    def python(self, *arguments):
        path = os.pathsep.join(map(str, [self._folder, ROOT]))
        env = os.environ | {"PYTHONPATH": path, "QUEUETY_DSN": self._dsn, "SCHEMA": self._schema}
        log_path = self._logs / f"{self._folder.name}-{len(self.processes)}.log"
        self.processes.append(_Process([sys.executable, "-P", *arguments], log_path, env))
        return self.processes[-1]

    def command(self, *arguments):
        return self.python("-m", "queuety_async", *arguments, "--schema", self._schema)

    async def run(self, *arguments):
        process = self.command(*arguments)
        assert await process.exited(90) == 0, process.log
        return process.log

    async def workers(self, count, *arguments):
        workers = [self.command("worker", "tests.postgres.jobs", *arguments) for _ in range(count)]
        await asyncio.gather(*(logs(worker, " started ") for worker in workers))
        return workers


class _Process(WorkerProcess):
    def __init__(self, command, log_path, env):
        self.log_path = log_path
        with open(log_path, "w") as log:
            subprocess.Popen.__init__(self, command, stdout=log, stderr=log, cwd=ROOT, env=env)


async def logs(process, text):
    await eventually(lambda: text in process.log or process.poll() is not None, 90)
    assert text in process.log, process.log


@contextmanager
def running(folder, dsn, schema, log_folder):
    release = Release(folder, dsn, schema, log_folder)
    try:
        yield release
    finally:
        for process in release.processes:
            process.kill()
            process.wait()
            print(f"--- {process.log_path.name}\n{process.log[-1500:]}")
