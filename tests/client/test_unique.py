"""Unique dispatch and debouncing."""

import asyncio
from datetime import timedelta

import pytest

from queuety_async import Job, Queuety, current_job
from queuety_async.middleware import ConcurrencyLimited
from tests.support import counts, eventually, has_counts, held_until, note, reaches, sql


class Sync(Job, max_attempts=1, backoff=0):
    version: int = 0
    tags: dict[str, int] | None = None
    held: bool = False
    failures: int = 0

    async def handle(self) -> int:
        note("start", version=self.version)
        if self.held:
            await held_until()
        if current_job().attempt <= self.failures:
            raise ConnectionError("down")
        return self.version


class OtherSync(Sync):
    pass


async def test_a_twin_is_the_same_class_and_payload(app):
    first = await Sync(1, {"a": 1, "b": 2}).dispatch(unique=True)
    twin = await Sync(1, {"b": 2, "a": 1}).dispatch(unique=True, queue="other")
    assert (first.created, twin.created, twin) == (True, False, first)
    assert (await Sync(2, {"a": 1, "b": 2}).dispatch(unique=True)).created
    assert (await OtherSync(1, {"a": 1, "b": 2}).dispatch(unique=True)).created
    assert (await Sync(1, {"a": 1, "b": 2}).dispatch(unique=False)).created


@pytest.mark.parametrize("key", ["k", "\x00\ud800", "é" * 10_000], ids=["short", "unprintable", "long"])
async def test_a_key_is_shared_by_classes_and_the_first_payload_stays(app, key):
    first = await Sync(1).dispatch(unique=key)
    assert await OtherSync(2).dispatch(unique=key) == first
    assert (await first.info()).payload["version"] == 1
    assert (await Sync(1).dispatch(unique=key + "x")).created


async def test_twins_within_one_dispatch_many(app):
    refs = await app.dispatch_many([Sync(2), Sync(1), Sync(2)], unique=True)
    assert ([ref.created for ref in refs], refs[0]) == ([True, True, False], refs[2])


async def test_fifty_tasks_on_five_apps_make_one_job(app, dsn):
    async def dispatch_ten(round):
        async with Queuety(dsn, schema=app.schema) as other:
            return await asyncio.gather(*(other.dispatch(Sync(round), unique=True) for _ in range(10)))

    for round in range(3):
        refs = [ref for refs in await asyncio.gather(*(dispatch_ten(round) for _ in range(5))) for ref in refs]
        assert (len({ref.id for ref in refs}), sum(ref.created for ref in refs)) == (1, 1)
    assert await counts(app) == {"pending": 3}


@pytest.mark.parametrize("debounce", [None, 0.002])
async def test_every_dispatch_gets_a_job_while_twins_keep_finishing(app, journal, debounce):
    async def keep_dispatching():
        keys = [n % 3 for n in range(40)]
        return [(key, await Sync(key).dispatch(unique=True, debounce=debounce)) for key in keys]

    async with app.worker():
        pairs = [pair for pairs in await asyncio.gather(*(keep_dispatching() for _ in range(8))) for pair in pairs]
        assert await asyncio.gather(*(ref.result(30) for _, ref in pairs)) == [key for key, _ in pairs]
    assert len(journal("start")) == sum(ref.created for _, ref in pairs) == len({ref for _, ref in pairs})


@pytest.mark.parametrize("ending", ["completed", "buried", "cancelled"])
async def test_the_key_is_held_through_the_run_and_free_after_it(app, journal, ending):
    async with app.worker():
        first = await Sync(held=True, failures=int(ending == "buried")).dispatch(unique="k")
        await journal.wait("start")
        assert await Sync().dispatch(unique="k") == first
        await first.cancel() if ending == "cancelled" else journal.release()
        await reaches(first, ending)
        assert (await Sync().dispatch(unique="k")).created


async def test_a_key_is_free_once_its_pending_job_is_cancelled(app):
    await (await Sync().dispatch(unique=True)).cancel()
    assert (await Sync().dispatch(unique=True)).created


async def test_a_retry_meets_its_queued_twin(app, journal):
    async with app.worker():
        first = await Sync(1, held=True, failures=1).dispatch(unique="k", debounce=0.01, max_attempts=2)
        await journal.wait("start")
        second = await Sync(2).dispatch(unique="k", debounce=600)
        journal.release()
        assert await first.result(30) == 1
    assert (second.created, await Sync(3).dispatch(unique="k", debounce=600)) == (True, second)


@pytest.mark.parametrize("commits", [True, False])
async def test_twins_wait_for_an_open_transaction_and_hold_up_nothing_else(app, connection, commits):
    await connection.execute("BEGIN")
    first = await Sync().dispatch(unique="k", connection=connection)
    twins = asyncio.gather(*(Sync().dispatch(unique="k") for _ in range(50)))
    neighbour = asyncio.create_task(Sync().dispatch(unique="another"))
    waiting = "SELECT FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))"
    await eventually(lambda: sql(app, waiting, connection.get_server_pid()))
    assert (await neighbour).created
    assert (await Sync().dispatch()).created
    assert not twins.done()
    await connection.execute("COMMIT" if commits else "ROLLBACK")
    refs = await twins
    assert (len(set(refs)), refs[0] == first, sum(ref.created for ref in refs)) == (1, commits, int(not commits))


async def test_a_retried_job_takes_its_key_back(app, admin, journal):
    buried = await Sync(failures=1).dispatch(unique="k")
    await app.worker().drain()
    assert await admin.retry([buried.id]) == [buried.id]
    assert await Sync().dispatch(unique="k") == buried


@pytest.mark.parametrize("options", [{}, {"debounce": 60}], ids=["plain", "debounced"])
async def test_a_buried_job_is_not_retried_while_it_has_an_unfinished_twin(app, admin, journal, options):
    buried = await Sync(failures=1).dispatch(unique="k")
    await app.worker().drain()
    await Sync().dispatch(unique="k", **options)
    assert await admin.retry([buried.id]) == []
    assert await counts(app) == {"buried": 1, "pending": 1}


async def test_of_two_buried_twins_one_is_retried(app, admin, journal):
    for _ in range(2):
        await Sync(failures=1).dispatch(unique="k")
        await app.worker().drain()
    assert await admin.retry_buried() == 1
    assert await counts(app) == {"buried": 1, "pending": 1}


async def test_debounce_keeps_the_latest_payload_and_pushes_the_start_back(app):
    first = await Sync(1).dispatch(unique="k", debounce=600)
    before = await first.info()
    second = await Sync(2).dispatch(unique="k", debounce=timedelta(minutes=20))
    after = await second.info()
    assert (second, second.created, after.payload["version"]) == (first, False, 2)
    assert after.run_at - before.run_at >= timedelta(minutes=10)


async def test_debounce_stops_pushing_at_max_wait(app):
    ref = await Sync(1).dispatch(unique="k", debounce=60, max_wait=100)
    await Sync(2).dispatch(unique="k", debounce=600, max_wait=6000)
    info = await ref.info()
    assert (info.run_at - info.created_at, info.payload["version"]) == (timedelta(seconds=100), 2)


async def test_a_steady_stream_runs_and_its_last_payload_is_never_lost(app, journal):
    async with app.worker():
        version = 0
        while len(journal("start")) < 3:
            last = await Sync(version := version + 1).dispatch(unique="k", debounce=0.1, max_wait=0.2)
        assert await last.result(30) == version
    assert len(journal("start")) <= version


async def test_a_job_debounced_in_a_transaction_waits_for_the_commit(app, connection, journal):
    ref = await Sync(1).dispatch(unique="k", debounce=0.001)
    async with connection.transaction():
        await Sync(2).dispatch(unique="k", debounce=0.001, connection=connection)
        await Sync(3).dispatch()
        async with app.worker():
            await has_counts(app, pending=1, completed=1)
    async with app.worker():
        assert await ref.result(30) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unique": ""}, "unique must not be empty"),
        ({"unique": 7}, "unique must be a string"),
        ({"debounce": 1}, "debounce needs unique"),
        ({"unique": True, "debounce": 0}, "debounce must be more than 0"),
        ({"unique": True, "debounce": 1, "delay": 1}, "only one of"),
        ({"unique": True, "max_wait": 1}, "max_wait has no meaning"),
    ],
)
async def test_bad_options_are_refused(app, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        await Sync().dispatch(**options)


@pytest.mark.parametrize("new_arrives", ["during the run", "during the backoff"])
async def test_the_newest_debounced_payload_runs_last_though_an_older_one_fails(app, journal, new_arrives):
    class Retried(Sync, max_attempts=2, backoff=0.5):
        pass

    async with app.worker() as worker:
        old = await Retried(1, held=True, failures=1).dispatch(unique="k", debounce=0.01)
        await journal.wait("start")
        if new_arrives == "during the backoff":
            journal.release()
            await eventually(lambda: sql(app, "SELECT FROM queuety.jobs WHERE errors <> '[]'"))
        new = await Retried(2).dispatch(unique="k", debounce=0.01)
        journal.release()
        assert await new.result(30) == 2
        await old.result(30)
        await worker.drain()
    versions = [start["version"] for start in journal("start")]
    assert versions == sorted(versions)


async def test_a_debounced_job_that_waits_at_a_limit_still_merges(app, journal):
    class Limited(Sync):
        def middleware(self):
            return [ConcurrencyLimited(1)]

    async with app.worker():
        await Limited(0, held=True).dispatch()
        await journal.wait("start")
        waiting = await Limited(1).dispatch(unique="k", debounce=0.01)
        await reaches(waiting, "waiting")
        assert await Limited(2).dispatch(unique="k", debounce=0.01) == waiting
        journal.release()
        assert await waiting.result(30) == 2
    assert [start["version"] for start in journal("start")] == [0, 2]
