"""A batch stops at a burial, and resumes when its buried jobs are retried."""

import pytest

from queuety_async import Batch, Bury, Job, current_job
from queuety_async.middleware import RateLimited
from tests.support import counts, eventually, has_counts, held_until, note, reaches, sql

from .test_batches import BROKEN, CALLBACKS, Part, called


class Charge(Job):
    n: int

    def middleware(self):
        return [RateLimited(5, 1)]

    async def handle(self):
        note("start", n=self.n)
        if self.n == 0:
            raise Bury("bad credentials")


class FailsOnceReleased(Job, backoff=0):
    async def handle(self):
        await held_until()
        if not current_job().app.state.is_mended:
            current_job().app.state.is_mended = True
            raise ConnectionError("the supplier is down")


@pytest.fixture
async def small_portions(app):
    await sql(app, "CREATE OR REPLACE FUNCTION queuety.flow_portion() RETURNS int LANGUAGE sql AS 'SELECT 3'")


async def test_jobs_on_their_way_to_a_limit_do_not_start_after_a_burial(app, journal):
    ref = await Batch([Charge(n) for n in range(1000)]).dispatch()
    async with app.worker():
        info = await ref.wait(30)
    assert (info.status, info.buried) == ("failed", 1)
    assert len(journal("start")) <= 5


async def test_no_job_starts_while_a_batch_is_stopped_in_portions(app, journal, small_portions):
    ref = await Batch([BROKEN] + [Part()] * 30).dispatch()
    await app.worker(concurrency=1).drain()
    info = await ref.info()
    assert (info.status, info.completed, info.cancelled) == ("failed", 0, 30)


async def test_a_large_batch_is_stopped_even_if_no_worker_takes_its_other_jobs(app, journal, small_portions):
    class Unserved(Part, queue="unserved"):
        pass

    ref = await Batch([BROKEN] + [Unserved()] * 30).dispatch()
    async with app.worker(["default"]):
        assert (await ref.wait(30)).cancelled == 30


async def test_a_job_whose_row_was_locked_at_the_burial_does_not_start(app, connection, journal):
    ref = await Batch([BROKEN, Part()]).dispatch()
    async with connection.transaction():
        await connection.execute(f"SELECT FROM {app.schema}.live WHERE id = $1 FOR UPDATE", ref.jobs[1].id)
        async with app.worker():
            await reaches(ref.jobs[0], "buried")
    await app.worker().drain()
    assert (await ref.jobs[1].info()).status == "cancelled"


async def test_retrying_the_buried_job_brings_back_those_it_cancelled(app, admin, journal, small_portions):
    ref = await Batch([BROKEN] + [Part()] * 10, **CALLBACKS).dispatch()
    async with app.worker(concurrency=1) as worker:
        for is_mended in False, True:
            assert (await ref.wait(30)).status == "failed"
            if is_mended:
                journal.release("mended")
            assert await admin.retry_buried() == 1
        info = await ref.wait(30)
        await worker.drain()
    assert (info.status, info.completed, info.cancelled) == ("completed", 11, 0)
    assert called(journal) == ["catch", "finally", "then"]


@pytest.mark.parametrize("action", ["retry", "purge"])
async def test_the_jobs_that_a_burial_cancelled_are_kept_for_as_long_as_the_buried_one(app, admin, journal, action):
    ref = await Batch([Part(), BROKEN, Part(), Part()]).dispatch()
    await app.worker(concurrency=1).drain()
    await app.db.fetch("prune_history", 0)
    assert await counts(app) == {"buried": 1, "cancelled": 2}
    if action == "retry":
        journal.release("mended")
        await admin.retry_buried()
        await app.worker().drain()
        assert (await ref.info()).status == "completed"
    else:
        await admin.purge("buried")
    await app.db.fetch("prune_history", 0)
    assert await counts(app) == {}


async def test_a_job_that_was_cancelled_on_request_does_not_come_back(app, admin, journal):
    ref = await Batch([BROKEN, Part(), Part()]).dispatch()
    await ref.jobs[1].cancel()
    await app.worker(concurrency=1).drain()
    journal.release("mended")
    await admin.retry_buried()
    await app.worker().drain()
    assert [(await job.info()).status for job in ref.jobs] == ["completed", "cancelled", "completed"]


async def test_the_rest_come_back_with_their_deadlines_once_every_burial_is_retried(app, admin, journal):
    class Later(Part, queue="unserved", expires=3600):
        pass

    class Second(Job):
        async def handle(self):
            await held_until()
            raise Bury("also broken")

    class First(Job):
        async def handle(self):
            await reaches(ref.jobs[0], "processing")
            raise Bury("broken")

    ref = await Batch([Second(), First(), Later()]).dispatch()
    expires_at = (await ref.jobs[2].info()).expires_at
    async with app.worker(["default"]):
        await reaches(ref.jobs[1], "buried")
        journal.release()
        await has_counts(app, buried=2, cancelled=1)
    await admin.retry([ref.jobs[0].id])
    await has_counts(app, pending=1, buried=1, cancelled=1)
    await admin.retry([ref.jobs[1].id])
    await has_counts(app, pending=3)
    assert (await ref.jobs[2].info()).expires_at == expires_at


async def test_a_job_that_ran_through_the_burial_and_the_retry_keeps_its_attempts(app, admin, journal):
    app.state.is_mended = False
    ref = await Batch([FailsOnceReleased(), BROKEN]).dispatch()
    async with app.worker():
        await reaches(ref.jobs[1], "buried")
        journal.release("mended")
        await admin.retry_buried()
        journal.release()
        assert (await ref.wait(30)).status == "completed"


async def test_waiting_for_a_flow_is_woken_by_a_notification(app, journal, monkeypatch):
    monkeypatch.setattr("queuety_async.client.results.POLL_WHILE_LISTENING", 3600)
    ref = await Batch([Part("wait")]).dispatch()
    with pytest.raises(TimeoutError):
        await ref.wait(0.05)
    await eventually(lambda: app.results._listening)

    async with app.worker():
        await reaches(ref.jobs[0], "processing")
        journal.release()
        assert (await ref.wait(30)).status == "completed"
