import asyncio
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress

import psycopg
import pytest

from queuety_async import Queuety
from tests.support import ROOT, WorkerProcess, eventually


class Shop:
    """A copy of the example project, on a database of its own."""

    def __init__(self, folder, dsn):
        self.folder = shutil.copytree(ROOT / "examples/django_shop", folder / "project")
        given = psycopg.conninfo.conninfo_to_dict(dsn)
        given["database"] = given.pop("dbname")
        env = {f"PG{name.upper()}": value for name, value in given.items()}
        self.there = {"cwd": self.folder, "env": os.environ | env}
        self.processes = []

    def add(self, path, source):
        with open(self.folder / path, "a") as file:
            file.write(textwrap.dedent(source))

    async def run(self, *arguments, fails=False):
        command = [sys.executable, *arguments]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, **self.there)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    async def python(self, source, **options):
        start = "import os, django; os.environ['DJANGO_SETTINGS_MODULE'] = 'shop.settings'; django.setup()\n"
        return await self.run("-c", start + textwrap.dedent(source), **options)

    async def start_worker(self):
        self.processes.append(worker := WorkerProcess([], self.folder / "worker.log", **self.there))
        await eventually(lambda: " started " in worker.log or worker.poll() is not None, 60)
        assert worker.poll() is None, worker.log
        return worker


@pytest.fixture
async def shop(tmp_path, users_database, django_runs_here):
    shop = Shop(tmp_path, users_database)
    yield shop
    for process in shop.processes:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()


@pytest.fixture
async def app(empty_database):
    async with Queuety(empty_database) as app:
        yield app
