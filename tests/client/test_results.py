"""Following a job: its result, its progress, and cancelling it."""

import asyncio
import math
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

import pytest

from queuety_async import (
    ConfigurationError,
    Job,
    JobNotFound,
    NoResult,
    Progress,
    Queuety,
    Skip,
    current_job,
)
from queuety_async.client import results
from tests.support import counts, eventually, held_until, note, reaches, sql

if TYPE_CHECKING:
    from collections import OrderedDict

LISTENERS = """
    SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = 'queuety.history'::regclass
    AND mode = 'ShareLock' AND granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@dataclass
class Invoice:
    day: date
    lines: set[int]


class Bill(Job):
    async def handle(self) -> list[Invoice]:
        return [Invoice(date(2024, 2, 29), {1, 2})]


class Unresolvable(Job):
    async def handle(self) -> "OrderedDict[str, int]":
        return {"a": 1}


class Double(Job):
    number: int

    async def handle(self) -> int:
        await asyncio.sleep(0.001 * (self.number % 4))
        return 2 * self.number


class Ends(Job, max_attempts=1):
    how: str

    async def handle(self):
        note("start")
        if self.how == "skip":
            raise Skip("nothing to do")
        if self.how == "fail":
            raise ConnectionError("the supplier is down")
        return {"object": object(), "nan": math.nan, "surrogate": "\ud800", "huge": "x" * 3_000_000}[self.how]


class Long(Job):
    async def handle(self) -> str:
        note("start")
        current_job().progress(1, 4, "row \x00 one")
        try:
            await held_until()
        finally:
            await asyncio.sleep(0)
            note("end")
        current_job().progress(4, 4)
        return "done"

    async def failed(self, error):
        note("failed")


@pytest.fixture
def no_polling(monkeypatch):
    monkeypatch.setattr(results, "POLL_WHILE_LISTENING", 3600)


async def test_a_result_comes_back_as_the_type_that_handle_declares(app):
    async with app.worker():
        ref = await Bill().dispatch()
        assert await ref.result(30) == await app.job(ref.id).result() == [Invoice(date(2024, 2, 29), {1, 2})]
        assert (await ref.info()).result[0]["day"] == "2024-02-29"
        assert await (await Unresolvable().dispatch()).result(30) == {"a": 1}


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [("skip", "skipped", "nothing to do"), ("fail", "buried", "ConnectionError: the supplier is down")],
)
async def test_a_job_without_a_result_says_why(app, journal, how, status, message):
    async with app.worker():
        with pytest.raises(NoResult, match=f"{status}.*{message}") as caught:
            await (await Ends(how).dispatch()).result(30)
    assert caught.value.status == status


@pytest.mark.parametrize("how", ["object", "nan", "surrogate", "huge"])
async def test_a_result_that_cannot_be_stored_is_reported_and_not_run_again(app, journal, caplog, how):
    ref = await Ends(how).dispatch(max_attempts=3)
    await app.worker().drain()
    with pytest.raises(NoResult, match="could not be stored"):
        await ref.result(30)
    assert ((await ref.info()).status, len(journal("start"))) == ("completed", 1)
    assert "could not be stored" in caplog.text


async def test_an_unknown_job(app):
    for ask in app.job(404).info, app.job(404).result:
        with pytest.raises(JobNotFound, match="404"):
            await ask()
    assert await app.job(404).cancel() is False


async def test_a_waiter_that_gives_up_leaves_the_job_and_other_waiters_alone(app):
    ref = await Double(4).dispatch()
    patient, cancelled = asyncio.create_task(ref.result()), asyncio.create_task(ref.result())
    with pytest.raises(TimeoutError, match=f"job {ref.id} did not finish"):
        await ref.result(0.05)
    cancelled.cancel()
    async with app.worker():
        assert await patient == 8


async def test_thousands_of_waiters_are_woken_on_a_few_connections(app, workers, no_polling):
    refs = await app.dispatch_many([Double(n) for n in range(3000)])
    results = asyncio.gather(*(ref.result(60) for ref in refs + refs))
    await eventually(lambda: sql(app, LISTENERS))
    mine = "SELECT FROM pg_stat_activity WHERE query LIKE '%' || $1 || '%' AND backend_type = 'client backend'"
    assert len(await sql(app, mine, app.schema)) <= 5
    await workers.start_many(2)
    assert await results == [2 * n for n in range(3000)] * 2


async def test_no_wake_up_is_lost_when_a_job_ends_as_its_first_waiter_arrives(app, dsn, no_polling):
    async with app.worker():
        for n in range(20):
            async with Queuety(dsn, schema=app.schema) as fresh:
                assert await (await fresh.dispatch(Double(n))).result(30) == 2 * n


async def test_a_waiter_outlives_its_connection(app, no_polling):
    ref = await Double(1).dispatch()
    waiter = asyncio.create_task(ref.result(30))
    ((pid,),) = await eventually(lambda: sql(app, LISTENERS))
    await sql(app, "SELECT pg_terminate_backend($1, 5000)", pid)
    await eventually(lambda: sql(app, LISTENERS))
    async with app.worker():
        assert await waiter == 2


async def test_closing_the_app_ends_its_waiters(app, dsn):
    async with Queuety(dsn, schema=app.schema) as other:
        waiter = asyncio.create_task((await other.dispatch(Double(1))).result())
        await eventually(lambda: sql(app, LISTENERS))
    with pytest.raises(ConfigurationError, match="closed"):
        await waiter


async def test_cancel_stops_a_job_on_another_worker(app, workers, journal):
    await workers.start()
    ref = await Long().dispatch()
    await journal.wait("start")
    assert await ref.cancel() is True
    with pytest.raises(NoResult, match="cancelled"):
        await ref.result(30)
    assert [entry["event"] for entry in journal()] == ["start", "end"]
    assert await ref.cancel() is False


async def test_a_cancelled_job_does_not_come_back_when_its_worker_dies(app, workers, journal):
    doomed = await workers.start()
    ref = await Long().dispatch()
    await journal.wait("start")
    doomed.kill()
    await doomed.exited()
    await ref.cancel()
    async with app.worker():
        await reaches(ref, "cancelled")
    assert len(journal("start")) == 1


async def test_cancel_at_any_moment_around_the_claim(app, journal):
    async def dispatch_and_cancel(n):
        ref = await Long().dispatch()
        await asyncio.sleep(n / 2000)
        assert await ref.cancel()
        await reaches(ref, "cancelled")

    async with app.worker(concurrency=20):
        await asyncio.gather(*(dispatch_and_cancel(n) for n in range(100)))
    assert await counts(app) == {"cancelled": 100}
    assert len(journal("start")) == len(journal("end"))


async def test_progress_shows_while_the_job_runs_and_after(app, journal):
    async def progress():
        return (await ref.info()).progress

    ref = await Long().dispatch()
    assert await progress() is None
    async with app.worker():
        assert await eventually(progress) == Progress(1, 4, "row \\x00 one")
        journal.release()
        await ref.result(30)
    assert await progress() == Progress(4, 4)
