"""A caller's transaction sends no NOTIFY, which would serialise every commit on the server."""

import asyncio
import json
import time

import asyncpg
import pytest

from queuety_async import Batch, Chain, Job, Queuety, current_job
from queuety_async.worker import maintenance, poller
from tests.rig import Server
from tests.support import eventually, has_counts, sql


class Step(Job):
    async def handle(self): ...


class TwoPhase(Job, max_attempts=1):
    async def handle(self):
        connection = await asyncpg.connect(current_job().app.dsn)
        await in_two_phases(connection, lambda: current_job().complete(connection, "prepared"))
        await connection.close()


async def in_two_phases(connection, work):
    """PostgreSQL refuses to prepare a transaction that has sent a NOTIFY."""
    await connection.execute("BEGIN")
    await work()
    await connection.execute("PREPARE TRANSACTION 'test'")
    await connection.execute("COMMIT PREPARED 'test'")


@pytest.fixture(scope="module")
def dsn():
    with Server(max_prepared_transactions=2) as server:
        yield server.dsn


@pytest.fixture
def no_polls(monkeypatch):
    """Only an announcement can then start a job."""
    monkeypatch.setattr(poller, "POLL_EVERY", 30)
    monkeypatch.setattr(maintenance, "PROMPTLY", 30)


@pytest.mark.parametrize(
    ("what", "options", "jobs"),
    [
        (Step(), {}, 1),
        (Step(), {"unique": True, "debounce": 0.01}, 1),
        (Step(), {"in_order": "k", "tenant": "t"}, 1),
        (Chain([Step(), Step()]), {}, 2),
        (Batch([Step(), Step()], then=Step()), {}, 3),
        (Batch([], then=Step()), {}, 1),
    ],
)
async def test_a_dispatch_commits_in_two_phases_and_is_announced(app, connection, no_polls, what, options, jobs):
    async with app.worker():
        await (await Step().dispatch()).result(10)
        await in_two_phases(connection, lambda: what.dispatch(connection=connection, **options))
        await has_counts(app, completed=1 + jobs, timeout=10)
    assert await sql(app, "SELECT FROM queuety.outbox") == []


@pytest.mark.parametrize("followed_by", ["chain", "batch", "order"])
async def test_a_completion_commits_in_two_phases_and_what_follows_is_announced(app, no_polls, followed_by):
    async with app.worker():
        if followed_by == "order":
            first, _ = await app.dispatch_many([TwoPhase(), Step()], in_order="k")
        else:
            flow = Chain([TwoPhase(), Step()]) if followed_by == "chain" else Batch([TwoPhase()], then=Step())
            first = (await flow.dispatch()).jobs[0]
        assert await first.result(10) == "prepared"
        await has_counts(app, completed=2, timeout=10)


@pytest.mark.parametrize("open_for", [0, 0.3])
async def test_a_job_starts_promptly_after_the_commit(app, connection, no_polls, open_for):
    class Prompt(Job):
        async def handle(self):
            starts.put_nowait(time.monotonic())

    starts, delays = asyncio.Queue(), []
    async with app.worker():
        for _ in range(5):
            async with connection.transaction():
                await Prompt().dispatch(connection=connection)
                await asyncio.sleep(open_for)
            committed_at = time.monotonic()
            delays.append(await asyncio.wait_for(starts.get(), 10) - committed_at)
    assert min(delays) < 0.05


@pytest.mark.parametrize("options", [{}, {"in_order": "k"}])
async def test_a_worker_finds_the_job_of_a_process_that_ended_before_the_commit(app, dsn, schema, connection, options):
    async with app.worker():
        await (await Step().dispatch()).result(10)
        async with connection.transaction(), Queuety(dsn, schema=schema) as gone:
            await gone.dispatch(Step(), connection=connection, **options)
        await has_counts(app, completed=2, timeout=10)
        await eventually(lambda: sql(app, "SELECT WHERE NOT EXISTS (SELECT FROM queuety.outbox)"))


async def test_a_huge_dispatch_for_many_tenants_is_one_message_and_a_later_tenant_is_not_behind_it(
    app, connection, no_polls
):
    class OfShop(Job, tenant="shop {shop}"):
        shop: int

        async def handle(self):
            starts.append(self.shop)

    starts, topics = [], []
    (channel,) = (await sql(app, "SELECT queuety.channel('workers')"))[0]
    await connection.add_listener(channel, lambda *message: topics.append(json.loads(message[-1])["topic"]))
    async with app.worker(concurrency=10):
        await (await Step().dispatch()).result(10)
        await app.dispatch_many(OfShop(n % 5000) for n in range(15_000))
        await eventually(lambda: starts)
        await OfShop(-1).dispatch()
        started_before = len(starts)
        await has_counts(app, completed=15_002, timeout=60)
    assert topics.count("due") == 2
    assert starts.index(-1) - started_before < 2000
