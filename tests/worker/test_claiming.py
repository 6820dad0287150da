"""What a worker claims, and what claiming costs when there is nothing that it can take."""

import asyncio
import gc
import time
import tracemalloc
import weakref

import pytest

from queuety_async import Job, Queuety, current_job
from queuety_async.middleware import ConcurrencyLimited
from queuety_async.testing import drain
from queuety_async.worker import completer, slots
from tests.support import counts, eventually, has_counts, reaches, sql

from .jobs import Held, Quick

COPY_JOB = """
    INSERT INTO queuety.live (name, queue, priority, max_attempts, run_at, payload)
    SELECT coalesce($2, name), queue, priority, max_attempts, run_at, payload FROM queuety.live, generate_series(1, $3)
    WHERE id = $1"""


class Timed(Job):
    tag: str = ""
    seconds: float = 0

    async def handle(self):
        starts.append((self.tag, time.monotonic()))
        if self.seconds:
            await asyncio.sleep(self.seconds)


class Raises(Job, max_attempts=1):
    n: int

    def middleware(self):
        return [ConcurrencyLimited(100)]

    async def handle(self):
        current_job().app.state.jobs[self.n] = self
        raise OSError


starts = []


@pytest.fixture(autouse=True)
def _no_starts():
    starts.clear()


async def has_claimed_ahead(app, concurrency):
    """Wait until a worker has given back jobs that it claimed beyond its slots, and runs just these many."""
    await eventually(lambda: sql(app, "SELECT FROM queuety.live WHERE reason = 'its worker had no free slot for it'"))
    await eventually(lambda: sql(app, "SELECT FROM queuety.live HAVING count(worker) = $1", concurrency))


async def test_slow_jobs_that_were_claimed_ahead_go_to_another_worker(app, release):
    await app.dispatch_many([Quick()] * 2000 + [Held()] * 100)
    async with app.worker(concurrency=40, shutdown_grace=1):
        await has_claimed_ahead(app, 40)
        async with app.worker(concurrency=60):
            await eventually(lambda: sql(app, "SELECT FROM queuety.live HAVING count(worker) = 100"))
            shares = await sql(app, "SELECT count(*) FROM queuety.live GROUP BY worker ORDER BY 1")
            release.set()
    assert [count for (count,) in shares] == [40, 60]
    assert await sql(app, "SELECT FROM queuety.jobs WHERE attempts <> 1") == []


@pytest.mark.parametrize("change", ["priority", "pause", "cancel"])
async def test_jobs_that_were_claimed_ahead_give_way_within_a_tenth_of_a_second(app, admin, change):
    refs = await app.dispatch_many([Quick()] * 2000 + [Timed("slow", 0.05)] * 2000)
    async with app.worker(concurrency=40, shutdown_grace=1):
        await eventually(lambda: starts)
        if change == "priority":
            await app.dispatch_many([Timed("urgent", 0.05)] * 1000, priority=1)
        elif change == "pause":
            await admin.pause("default")
        else:
            await sql(app, "SELECT queuety.cancel($1, 'cancelled')", [ref.id for ref in refs])
        changed_at = time.monotonic()
        await asyncio.sleep(1)
    # In a tenth of a second each slot starts three of these jobs at most, however loaded the machine is.
    assert sum(tag == "slow" and at > changed_at for tag, at in starts) <= 3 * 40


@pytest.mark.parametrize(("concurrency", "batch"), [(100, 2000), (300, 2000), (300, 100)])
async def test_jobs_that_were_claimed_ahead_and_given_back_are_not_overtaken(app, monkeypatch, concurrency, batch):
    monkeypatch.setattr(completer, "MAX_BATCH", batch)
    monkeypatch.setattr(slots, "GIVE_BACK_AFTER", 0)  # Many go back, often while a later claim is under way.
    tags = [str(n) for n in range(6000)]
    await app.dispatch_many([Timed(tag, 0.002) for tag in tags[:3000]], priority=1)
    await app.dispatch_many([Timed(tag, 0.002) for tag in tags[3000:]])
    await app.worker(concurrency=concurrency).drain()
    assert await sql(app, "SELECT FROM queuety.history WHERE claims > 1")
    assert [tag for tag, _ in starts] == tags


async def test_the_jobs_of_one_claim_start_by_priority_and_age_wherever_their_rows_are(app):
    for tag, priority in ("d", 0), ("b", 1), ("a", 2), ("e", 0), ("c", 1):
        await Timed(tag).dispatch(priority=priority)
    await sql(app, "UPDATE queuety.live SET reason = 'This moves the row.' WHERE id <= 2")
    await app.worker().drain()
    assert [tag for tag, _ in starts] == list("abcde")


async def test_a_run_that_raised_is_freed_without_the_cycle_collector(app, caplog):
    caplog.set_level("CRITICAL", "queuety_async.jobs")  # A captured record would keep the error.
    app.state.jobs = weakref.WeakValueDictionary()
    await app.dispatch_many([Raises(n) for n in range(10)])
    gc.disable()
    try:
        await drain(app)
        assert (await counts(app), list(app.state.jobs)) == ({"buried": 10}, [])
    finally:
        gc.enable()


async def test_memory_follows_the_concurrency_and_not_the_backlog(app):
    class Large(Job):
        text: str

        async def handle(self): ...

    await app.dispatch_many([Quick()] * 500)
    await app.dispatch_many([Large("x" * 2_000_000)] * 100)
    tracemalloc.start()
    try:
        await app.worker(concurrency=4).drain()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert await counts(app) == {"completed": 600}
    assert peak < 50_000_000


async def rows_read(dsn, schema, jobs_run):
    """How many rows of the backlog have been read. Connections report that as they close."""
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relid = 'queuety.live'::regclass"
    async with Queuety(dsn, schema=schema) as app:
        return (await eventually(lambda: sql(app, f"{read} AND n_tup_del = $1", jobs_run)))[0][0]


@pytest.mark.parametrize(
    ("name", "delay", "queue"), [("Unknown", 600, "default"), ("Unknown", 0, "default"), (None, 0, "x")]
)
async def test_a_backlog_that_a_worker_cannot_run_is_not_read_for_each_job(dsn, schema, name, delay, queue):
    backlog = 20_000
    async with Queuety(dsn, schema=schema) as app:
        await sql(app, COPY_JOB, (await Quick().dispatch(delay=delay, queue=queue)).id, name, backlog)
        await sql(app, "UPDATE queuety.live SET name = 'Unknown' WHERE id = 1")
        async with app.worker(queues=["default"]):
            for n in range(40):
                assert await (await Quick(n).dispatch()).result(10) == n
                await asyncio.sleep(0.1)
    # Leaving reads the backlog twice, and starting reads the due jobs of unknown classes.
    assert await rows_read(dsn, schema, 40) < (5 if name and not delay else 3) * backlog


@pytest.mark.parametrize("place", ["lane", "line"])
async def test_a_locked_job_is_not_asked_for_in_a_tight_loop(app, release, connection, statements, place):
    class OneAtATime(Held):
        def middleware(self):
            return [ConcurrencyLimited(1)]

    async with app.worker():
        await reaches(await OneAtATime().dispatch(), "processing")
        await eventually(lambda: sql(app, "SELECT FROM queuety.gates"))
        ref = await OneAtATime().dispatch(delay=0.3 if place == "lane" else 0)
        await reaches(ref, "pending" if place == "lane" else "waiting")
        async with connection.transaction():
            await connection.execute(f"SELECT FROM {app.schema}.live WHERE id = $1 FOR UPDATE", ref.id)
            release.set()
            statements.clear()
            await asyncio.sleep(1.5)
            assert len(statements) < 100  # A line is tried again every 20 ms.
        await reaches(ref, "completed")


async def test_an_idle_worker_sends_no_claims(app, statements):
    await Quick().dispatch(delay=600)
    async with app.worker():
        await asyncio.sleep(1.2)
    assert statements == []


async def test_a_worker_that_is_stopped_as_it_starts_leaves_nothing_behind(app, caplog):
    await app.dispatch_many([Quick()] * 50)
    tasks = asyncio.all_tasks()
    for milliseconds in range(11):
        async with app.worker(concurrency=1):
            await asyncio.sleep(milliseconds / 1000)
    gc.collect()
    assert [record.getMessage() for record in caplog.records if record.levelname != "INFO"] == []
    assert asyncio.all_tasks() <= tasks
    assert "processing" not in await counts(app)
    await app.worker().drain()
    await has_counts(app, completed=50)
