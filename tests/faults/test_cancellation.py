"""Handlers that raise what they should not, run too long, or will not be cancelled."""

import asyncio
import random
import sys

import pytest

from queuety_async import Job, current_job
from queuety_async.middleware import ConcurrencyLimited, Timeout, UniqueJob, WithoutOverlapping
from tests.support import counts, eventually, held_until, note, sql

from .jobs import CLEAN, Task, ended, session_pid


async def exit_now():
    sys.exit(3)


class Hostile(Job, max_attempts=2, backoff=0):
    how: str

    async def handle(self):
        match self.how:
            case "CancelledError":
                raise asyncio.CancelledError
            case "cancels itself":
                asyncio.current_task().cancel()
                await asyncio.sleep(1)
            case "SystemExit":
                await exit_now()
            case "exits in a task":
                await asyncio.create_task(exit_now())
            case "KeyboardInterrupt":
                raise KeyboardInterrupt
            case "GeneratorExit":
                raise GeneratorExit
            case "group":
                raise BaseExceptionGroup("several", [ValueError(), asyncio.CancelledError(), SystemExit()])


class Timed(Job, max_attempts=1):
    seconds: float
    own_error: bool = False

    def middleware(self):
        return [Timeout(self.seconds)]

    async def handle(self):
        note("start")
        if self.own_error:
            raise TimeoutError("the supplier did not answer")
        await held_until("never")


class Overruns(Task):
    def middleware(self):
        return [Timeout(1), *super().middleware()]


class CutShort(Job, max_attempts=1):
    n: int
    limit: float

    def middleware(self):
        key = str(self.n % 40)
        lock = [UniqueJob(key), WithoutOverlapping(key), ConcurrencyLimited(1, key=key)][self.n % 3]
        return [Timeout(self.limit), lock][:: 1 if self.n % 2 else -1]

    async def handle(self):
        note("start")
        try:
            await asyncio.sleep(0 if self.limit > 10 else 100)
        finally:
            await asyncio.sleep(0.002)
            note("end", id=current_job().id)


async def test_whatever_a_handler_raises_fails_only_its_own_attempt(workers, journal):
    worker = await workers.start()
    bystander = await Task(until="go").dispatch()
    await journal.wait("start")
    aliases = {"cancels itself": "CancelledError", "exits in a task": "SystemExit", "group": "BaseExceptionGroup"}
    for how in ("CancelledError", "SystemExit", "KeyboardInterrupt", "GeneratorExit", *aliases):
        assert await ended(await Hostile(how).dispatch()) == ("buried", 2, [aliases.get(how, how)] * 2)
    journal.release()
    assert await ended(bystander) == CLEAN
    assert worker.poll() is None and len(journal("start")) == 1


async def test_under_a_timeout_the_true_cause_is_recorded_once(app, journal):
    async with app.worker(shutdown_grace=0):
        shut_down = await Timed(600).dispatch()
        await journal.wait("start")
        assert await ended(await Timed(0.05).dispatch()) == ("buried", 1, ["JobTimeout"])
        assert await ended(await Timed(600, own_error=True).dispatch()) == ("buried", 1, ["TimeoutError"])
    info = await shut_down.info()
    assert (info.status, info.attempts, info.errors, info.reason) == ("pending", 0, [], "its worker shut down")


@pytest.mark.parametrize("lock", ["row", "unique"])
async def test_a_job_that_swallows_its_cancellation_is_named_and_keeps_its_lock(app, journal, caplog, lock):
    async with app.worker():
        ref = await Overruns(until="go", style="stubborn", lock=lock).dispatch()
        await journal.wait("swallowed")
        await eventually(lambda: "Overruns #1 (attempt 1) overran" in caplog.text)
        assert (await ended(await Task(lock=lock).dispatch()))[0] == "skipped"
        journal.release()
        assert await ended(ref) == ("buried", 1, ["JobTimeout"])
        assert await ended(await Task(lock=lock).dispatch()) == CLEAN


async def test_jobs_cut_short_at_random_points_leak_nothing_and_finish_their_clean_up(app, workers, journal):
    worker = await workers.start("-c", "20")
    session = await session_pid(app, worker)
    chance = random.Random(4)
    await app.dispatch_many([CutShort(n, 10 ** chance.uniform(-5, -1.3)) for n in range(200)])

    async def all_ended():
        return set(await counts(app)) <= {"buried", "skipped"}

    await eventually(all_ended, 60)
    assert len(journal("start")) == len(journal("end")) > 0
    # Every lock is free: one job for each can take it.
    refs = await app.dispatch_many([CutShort(n, 60) for n in range(120)])
    assert [await ended(ref) for ref in refs] == [CLEAN] * 120
    assert await session_pid(app, worker) == session
    assert not await sql(app, "SELECT FROM pg_locks WHERE pid = $1 AND objsubid = 1", session)
    assert not await sql(app, "SELECT FROM queuety.gates WHERE holders <> '{}'")
    assert "failed while" not in worker.log
