"""What tests share: waiting on conditions, worker processes, and a record kept outside the database."""

import asyncio
import inspect
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
EXECUTABLE = str(Path(sys.executable).with_name("queuety-async"))


async def eventually(check, timeout=30):
    """Return the first true value of `check`, a plain or async function."""
    deadline = time.monotonic() + timeout
    while True:
        value = check()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"still false after {timeout} s: {inspect.getsource(check).strip()}"
        await asyncio.sleep(0.01)


async def reaches(ref, status, timeout=30):
    """Wait for a job to have this status, and return its info."""
    deadline = time.monotonic() + timeout
    while (info := await ref.info()).status != status:
        assert time.monotonic() < deadline, f"expected {status}, and have {info}"
        await asyncio.sleep(0.01)
    return info


async def sql(app, text, *args):
    """Run SQL in which `queuety.` stands for the app's schema."""
    text = app.db.sql.expand(text)
    return await app.db.run(lambda connection: connection.fetch(text, *args), 60)


async def counts(app):
    """The jobs of every queue by status, without the zeros."""
    return dict(await sql(app, "SELECT status, count(*) FROM queuety.jobs GROUP BY 1"))


async def has_counts(app, timeout=30, **expected):
    """Wait until these are all the jobs there are."""
    deadline = time.monotonic() + timeout
    while (found := await counts(app)) != expected:
        assert time.monotonic() < deadline, f"expected {expected}, and have {found}"
        await asyncio.sleep(0.02)


def note(event, **fields):
    """Called by handlers in any process. The time is comparable between processes."""
    line = json.dumps({"event": event, "at": time.monotonic(), "pid": os.getpid(), **fields})
    with open(os.environ["TEST_JOURNAL"], "a") as file:
        file.write(line + "\n")


class Journal:
    """Reads what `note` wrote, and lets a test release handlers that wait in `held_until`."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def __call__(self, event=None, **fields):
        entries = [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]
        wanted = fields if event is None else {"event": event, **fields}
        return sorted((e for e in entries if wanted.items() <= e.items()), key=lambda e: e["at"])

    async def wait(self, event, count=1, timeout=30, **fields):
        await eventually(lambda: len(self(event, **fields)) >= count, timeout)
        return self(event, **fields)

    def release(self, name="go"):
        Path(f"{self.path}.{name}").touch()

    def most_at_once(self, **fields):
        """The most runs that were between their "start" and their "end" together."""
        running = most = 0
        for entry in self(**fields):
            running += {"start": 1, "end": -1}.get(entry["event"], 0)
            most = max(most, running)
        return most

    def most_starts_within(self, seconds, **fields):
        times = [entry["at"] for entry in self("start", **fields)]
        return max(sum(first <= at < first + seconds for at in times[n:]) for n, first in enumerate(times))


async def held_until(name="go"):
    while not os.path.exists(f"{os.environ['TEST_JOURNAL']}.{name}"):
        await asyncio.sleep(0.01)


class WorkerProcess(subprocess.Popen):
    def __init__(self, arguments, log_path, **options):
        self.log_path = log_path
        with open(log_path, "w") as log:
            super().__init__([EXECUTABLE, "worker", *arguments], stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self.log_path.read_text()

    async def exited(self, timeout=30):
        await eventually(lambda: self.poll() is not None, timeout)
        return self.returncode


class Workers:
    """Starts real `queuety-async worker` processes on the test's schema, with the jobs of the test's module."""

    def __init__(self, app, module, folder):
        self._app, self._module, self._folder = app, module, folder
        self.all = []

    def spawn(self, *arguments, module=None, dsn=None, env=None):
        arguments = [module or self._module, "--dsn", dsn or self._app.dsn, "--schema", self._app.schema, *arguments]
        log_path = self._folder / f"worker-{len(self.all)}.log"
        self.all.append(WorkerProcess(arguments, log_path, cwd=ROOT, env=os.environ | (env or {})))
        return self.all[-1]

    async def start(self, *arguments, **options):
        (process,) = await self.start_many(1, *arguments, **options)
        return process

    async def start_many(self, count, *arguments, **options):
        processes = [self.spawn(*arguments, **options) for _ in range(count)]
        await eventually(lambda: all(" started " in p.log or p.poll() is not None for p in processes), 60)
        for process in processes:
            assert " started " in process.log, process.log
        return processes

    def stop(self):
        for process in self.all:
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGKILL)
            process.wait()
            print(f"--- worker {process.pid}\n{process.log[-6000:]}")
