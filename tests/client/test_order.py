"""Jobs with one `in_order` key run one at a time, in the order of dispatch."""

import asyncio
from itertools import pairwise

import asyncpg
import pytest

from queuety_async import Bury, Chain, Defer, Job, Queuety, Skip, current_job
from queuety_async.middleware import ConcurrencyLimited, RateLimited, WithoutOverlapping
from queuety_async.testing import drain
from tests.support import counts, eventually, has_counts, held_until, note, reaches, sql


class Event(Job, in_order="account:{account}", backoff=3600):
    n: int
    does: str = ""
    account: int = 1

    async def handle(self):
        run = current_job()
        note("start", n=self.n, account=self.account)
        try:
            await (held_until() if self.does == "hold" else asyncio.sleep(0.001))
        finally:
            note("end", n=self.n, account=self.account)
        if self.does == "fail" and run.attempt == 1:
            raise OSError
        if self.does == "defer" and not run.deferrals:
            raise Defer(3600)
        if self.does == "skip":
            raise Skip("not needed")
        if self.does == "bury" and not getattr(run.app.state, "is_mended", False):
            raise Bury("bad data")


class LimitedEvent(Event, queue="other", priority=5):
    def middleware(self):
        return [RateLimited(1, 3600), WithoutOverlapping(wait=True)]


class WideEvent(Event):
    def middleware(self):
        return [ConcurrencyLimited(2, "pair", cost=2)]


class NarrowEvent(Event):
    def middleware(self):
        return [ConcurrencyLimited(2, "pair")]


def started(journal, **fields):
    return [entry["n"] for entry in journal("start", **fields)]


async def test_order_holds_across_classes_queues_priorities_delays_retries_deferrals_and_limits(app, journal):
    await Event(0).dispatch(delay=3600, priority=-1)
    await app.dispatch_many([LimitedEvent(1), LimitedEvent(2), Event(3, "fail"), Event(4, "defer"), Event(5, "skip")])
    await Event(6).dispatch(delay=86_400, tenant="other")
    await Event(7, account=2).dispatch(priority=9, in_order="account:1")
    await drain(app)
    assert started(journal) == [0, 1, 2, 3, 3, 4, 4, 5, 6, 7]
    assert journal.most_at_once() == 1


async def test_keys_do_not_wait_for_one_another_and_a_waiting_job_says_why(app, journal):
    async with app.worker(), app.worker():
        first, second = await app.dispatch_many([Event(0, "hold"), Event(1)])
        await app.dispatch_many([Event(n, account=account) for n in range(10) for account in range(2, 12)])
        await has_counts(app, processing=1, waiting=1, completed=100)
        info = await second.info()
        assert (info.in_order, info.reason) == (
            "account:1",
            f"waits for job {first.id}, earlier in the order 'account:1'",
        )
        journal.release()
        await has_counts(app, completed=102)
    assert all(started(journal, account=account) == list(range(10)) for account in range(2, 12))


async def test_the_statement_that_ends_a_job_claims_the_next_of_its_key(app, journal):
    await app.dispatch_many([Event(n) for n in range(20)])
    async with app.worker():
        await has_counts(app, completed=20)
    times = await sql(app, "SELECT started_at, finished_at FROM queuety.jobs ORDER BY id")
    assert all(later["started_at"] == earlier["finished_at"] for earlier, later in pairwise(times))


@pytest.mark.parametrize("obstacle", ["paused", "delayed", "other queue"])
async def test_the_next_of_a_key_is_not_claimed_until_it_may_run(app, admin, journal, obstacle):
    options = {"delayed": {"delay": 3600}, "other queue": {"queue": "other"}}.get(obstacle, {})
    async with app.worker(queues=["default"]):
        first, second = await Event(0, "hold").dispatch(), await Event(1).dispatch(**options)
        await journal.wait("start")
        if obstacle == "paused":
            await admin.pause("default")
        journal.release()
        await first.result()
    info = await second.info()
    assert (info.status, info.started_at) == ("pending", None)


async def test_the_next_of_a_key_does_not_take_the_slots_of_a_line_that_the_same_statement_serves(
    app, journal, monkeypatch
):
    monkeypatch.setattr("queuety_async.limits.limiter.CROWDED_FOR", 0)  # The refusals are as if long ago.
    async with app.worker(concurrency=2):
        await app.dispatch_many([WideEvent(0, "hold"), Event(1)])
        await journal.wait("start")
        await app.dispatch_many([NarrowEvent(n, account=n) for n in (2, 3)], priority=9)
        await eventually(lambda: sql(app, "SELECT FROM queuety.live WHERE place = 'line' HAVING count(*) = 2"))
        journal.release()
        await has_counts(app, completed=4)
    assert started(journal) == [0, 2, 3, 1]


async def test_a_job_whose_worker_is_killed_runs_again_before_the_next(app, journal, workers):
    first = await workers.start()
    await app.dispatch_many([Event(0, "hold"), Event(1)])
    await journal.wait("start")
    first.kill()
    await first.exited()
    journal.release()
    async with app.worker():
        await has_counts(app, completed=2)
    assert started(journal) == [0, 0, 1]


async def test_cancelling_the_first_job_or_a_later_one_lets_the_rest_go(app, journal):
    first = await Event(0).dispatch(delay=3600)
    refs = await app.dispatch_many([Event(1), Event(2), Event(3)])
    await refs[1].cancel()
    await first.cancel()
    await app.worker().drain()
    assert started(journal) == [1, 3]


@pytest.mark.parametrize(("cure", "then"), [("retry", [0, 1, 2]), ("purge", [1, 2]), ("unblock", [1, 2])])
async def test_a_burial_blocks_its_key_visibly_until_someone_acts(app, admin, journal, cure, then):
    buried, second = await app.dispatch_many([Event(0, "bury"), Event(1)])
    await drain(app)
    await Event(2).dispatch()
    await drain(app)
    assert await counts(app) == {"buried": 1, "waiting": 2}
    assert f"job {buried.id}, earlier in the order 'account:1', was buried" in (await second.info()).reason
    assert not await admin.unblock("account:2")
    app.state.is_mended = True
    act, argument = {
        "retry": (admin.retry, [buried.id]),
        "purge": (admin.purge, "buried"),
        "unblock": (admin.unblock, "account:1"),
    }[cure]
    assert await act(argument)
    await drain(app)
    assert started(journal) == [0, *then]
    assert not await sql(app, "SELECT FROM queuety.order_keys")


async def test_a_burial_blocks_jobs_that_are_dispatched_after_it(app, journal):
    await Event(0, "bury").dispatch()
    await drain(app)
    await Event(1).dispatch()
    await drain(app)
    assert await counts(app) == {"buried": 1, "waiting": 1}


async def test_without_block_on_burial_the_rest_go_on_and_a_retry_waits_for_the_running_one(app, admin, journal):
    async with app.worker():
        buried, *_ = await app.dispatch_many([Event(0, "bury"), Event(1, "hold"), Event(2)], block_on_burial=False)
        await journal.wait("start", n=1)
        app.state.is_mended = True
        await admin.retry([buried.id])
        assert (await buried.info()).status == "waiting"
        journal.release()
        await has_counts(app, completed=3)
    assert started(journal) == [0, 1, 0, 2]


async def test_a_chains_steps_keep_their_places_in_the_order(app, journal):
    await Event(0).dispatch(delay=60)
    await Chain([Event(1), Event(2, "fail")]).dispatch()
    await Event(3).dispatch()
    await drain(app)
    assert started(journal) == [0, 1, 2, 2, 3]


async def test_an_open_transaction_holds_nothing_up(app, journal, connection):
    async with app.worker():
        async with connection.transaction():
            await Event(1).dispatch(connection=connection)
            await reaches(await Event(0).dispatch(), "completed")
        await has_counts(app, completed=2)
    assert started(journal) == [0, 1]


@pytest.mark.parametrize("has_head", [False, True])
async def test_a_committed_job_goes_first_even_if_its_process_died_before_announcing_it(
    app, dsn, journal, connection, has_head
):
    async with connection.transaction():
        async with Queuety(dsn, schema=app.schema) as doomed:
            await doomed.dispatch(Event(1), connection=connection)
        head = await app.dispatch(Event(0), delay=3600) if has_head else None
    await app.dispatch(Event(2))
    if head:
        await head.cancel()
    await drain(app)
    assert started(journal) == [1, 2]


async def test_racing_transactions_each_keep_their_own_order_and_never_overlap(app, dsn, journal):
    async def send(sender):
        connection = await asyncpg.connect(dsn)
        for n in range(sender * 100, sender * 100 + 30):
            async with connection.transaction():
                await Event(n).dispatch(connection=connection if n % 3 else None)
        await connection.close()

    async with app.worker(), app.worker():
        await asyncio.gather(*map(send, range(4)))
        await has_counts(app, completed=120)
    assert journal.most_at_once() == 1
    for sender in range(4):
        own = [n for n in started(journal) if n // 100 == sender]
        assert own == sorted(own)
