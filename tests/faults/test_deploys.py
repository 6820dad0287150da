"""Code that changes while jobs are queued, and the ways in which a program starts."""

import asyncio
import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.support import EXECUTABLE, counts, reaches

from .jobs import CLEAN, Task, ended

PRELUDE = """
import asyncio, os
from dataclasses import asdict
from queuety_async import Job, Queuety
app = Queuety(schema=os.environ["SCHEMA"])
"""


@pytest.fixture
def run(app, tmp_path):
    """Write `source` as the project's app.py, and run a command in its folder."""

    async def run(source, *command):
        (tmp_path / "app.py").write_text(PRELUDE + dedent(source))
        env = os.environ | {"QUEUETY_DSN": app.dsn, "SCHEMA": app.schema, "PYTHONDONTWRITEBYTECODE": "1"}
        done = await asyncio.to_thread(
            subprocess.run, command or [sys.executable, "app.py"], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


DRAIN = EXECUTABLE, "worker", "app", "--drain"
GREET = """
class Greet(Job):
    who: str

    async def handle(self):
        return f"hello {self.who}"

async def main():
    async with app:
        await Greet("you").dispatch()
"""
SCRIPT = GREET + "if __name__ == '__main__':\n    asyncio.run(main())\n"


async def test_a_job_dispatched_by_a_script_waits_visibly_for_a_worker_that_knows_it(app, run, journal):
    async with app.worker():
        await run(SCRIPT)
        assert await ended(await Task().dispatch()) == CLEAN
        info = await app.job(1).info()
        assert (info.status, info.attempts) == ("pending", 0)
        assert info.reason == "no worker on this queue has defined app.Greet"
        await run(SCRIPT, *DRAIN)
    assert await app.job(1).result(30) == "hello you"


async def test_queued_jobs_outlive_changes_to_their_fields(app, run):
    template = """
    class Gains(Job): {}
    class Loses(Job): {}
    class Needs(Job, max_attempts=1): {}
    class Retyped(Job, max_attempts=1): {}
    """
    handler = "\n        async def handle(self): return asdict(self)"

    def classes(*fields):
        return template.format(*(f"\n        {field}{handler}" for field in fields))

    dispatch = """
    async def main():
        async with app:
            await app.dispatch_many([Gains(1), Loses(1, 2), Needs(1), Retyped(1)])
    asyncio.run(main())
    """
    await run(classes("a: int", "a: int; b: int", "a: int", "size: int") + dispatch)
    await run(classes("a: int; b: int = 5", "a: int", "a: int; tenant: str", "size: list[int]"), *DRAIN)
    assert [await app.job(id).result(30) for id in (1, 2)] == [{"a": 1, "b": 5}, {"a": 1}]
    for id, field in (3, "tenant"), (4, "size"):
        (error,) = (await reaches(app.job(id), "buried")).errors
        assert error.type == "PayloadError" and field in error.message


async def test_an_app_built_at_import_works_in_forks_and_in_one_loop_after_another(app, run):
    await run(
        GREET
        + dedent("""
        async def work():
            await main()
            await app.worker().drain()

        asyncio.run(work())
        children = []
        for _ in range(2):
            if not (pid := os.fork()):
                asyncio.run(work())
                os._exit(0)
            children.append(pid)
        asyncio.run(work())
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
        """)
    )
    assert await counts(app) == {"completed": 4}


@pytest.mark.parametrize("skew", [3600, -3600])
async def test_a_clock_that_is_an_hour_off_changes_nothing(app, run, skew):
    await run(
        f"""
        import datetime, sys, time
        true_time, true_ns = time.time, time.time_ns
        time.time, time.time_ns = lambda: true_time() + {skew}, lambda: true_ns() + {skew} * 10**9

        class Skewed(datetime.datetime):
            @classmethod
            def now(cls, tz=None):
                return cls.fromtimestamp(time.time(), tz)

        for name, module in list(sys.modules.items()):
            if name.startswith("queuety_async") and getattr(module, "datetime", None) is datetime.datetime:
                module.datetime = Skewed
        from queuety_async.middleware import RateLimited, WithoutOverlapping

        class Tick(Job):
            def middleware(self):
                return [RateLimited(1, 0.3), WithoutOverlapping(release_after=60)]

            async def handle(self): ...

        async def main():
            async with app.worker():
                await Tick().dispatch(delay=1800)
                for ref in await app.dispatch_many([Tick(), Tick()], delay=0.2):
                    await ref.result(30)
        asyncio.run(main())
        """
    )
    assert await counts(app) == {"pending": 1, "completed": 2}
    later, *ticks = [await app.job(id).info() for id in (1, 2, 3)]
    assert (later.run_at - later.created_at).total_seconds() == 1800
    first, second = sorted((tick.finished_at - tick.created_at).total_seconds() for tick in ticks)
    assert first >= 0.2 and second >= 0.5
