"""Under load a second statement goes on the connection for maintenance. Trouble there loses and holds up no job."""

import asyncio
from collections import Counter

import pytest

from queuety_async import DatabaseError, Job, current_job
from queuety_async.postgres.connection import Connection
from tests.support import eventually, has_counts, sql

JOBS = 3000


class Counted(Job, max_attempts=1):
    padding: str = ""

    async def handle(self):
        run = current_job()
        run.app.state.runs[run.id] += 1
        await run.app.state.may_end.wait()


@pytest.fixture
def runs(app):
    app.state.runs, app.state.may_end = Counter(), asyncio.Event()
    app.state.may_end.set()
    return app.state.runs


@pytest.fixture
def worker(app):
    return app.worker(concurrency=300)


@pytest.fixture
def around_calls(monkeypatch, worker):
    """Sends each `work()` through `around(connection, is_spare, arguments, send)`."""

    def install(around):
        call = Connection.call

        def intercept(self, procedure, arguments):
            is_spare = worker._runtime is not None and self is worker._runtime.exchange._spare
            return around(self, is_spare, arguments, lambda: call(self, procedure, arguments))

        monkeypatch.setattr(Connection, "call", intercept)

    return install


@pytest.mark.parametrize("padding", [0, 8100])
async def test_no_claim_waits_behind_slow_maintenance(app, runs, worker, around_calls, release, padding):
    maintenance, total = [], 0

    async def queue_maintenance(connection, is_spare, arguments, send):
        if is_spare and arguments.lanes and not maintenance:
            maintenance.append(asyncio.create_task(connection.run(lambda _: release.wait(), timeout=600)))
        return await send()

    around_calls(queue_maintenance)
    async with worker:
        try:
            while not maintenance:  # Real maintenance may have the spare connection for all of one round.
                await app.dispatch_many([Counted("x" * padding)] * JOBS)
                await has_counts(app, completed=(total := total + JOBS))
        finally:
            release.set()
    assert await asyncio.gather(*maintenance) == [True]
    assert set(runs.values()) == {1}


@pytest.mark.parametrize("has_committed", [True, False])
@pytest.mark.parametrize("half", ["lanes", "finished"])
async def test_a_lost_answer_loses_no_job_and_repeats_none(app, runs, worker, around_calls, half, has_committed):
    lost, may_end = [], app.state.may_end

    async def lose_answers(connection, is_spare, arguments, send):
        if not (is_spare or may_end.is_set() or arguments.finished or arguments.wanted):
            # Successes only go on the side behind a slow statement, so the running jobs end just as this one is sent.
            may_end.set()
            may_end.clear()
            await asyncio.sleep(0.1)
        if not (is_spare and getattr(arguments, half) and len(lost) < 2):
            return await send()
        if has_committed:
            await send()
        lost.append(arguments)
        raise DatabaseError("the answer was lost", may_have_committed=True)

    async def has_lost_one():
        if len(runs) == len(refs) and not lost:
            refs.extend(await app.dispatch_many([Counted()] * JOBS))  # Maintenance had the spare connection all along.
        if len(worker._runtime.slots.running) == worker.concurrency and not may_end.is_set():
            worker._runtime.exchange.limiter.errands.sweep = True  # This has even a full worker send a statement.
        return lost

    around_calls(lose_answers)
    refs = list(await app.dispatch_many([Counted()] * JOBS))
    if half == "finished":
        may_end.clear()
    async with worker:
        try:
            await eventually(has_lost_one)
        finally:
            may_end.set()
        await has_counts(app, completed=len(refs))
    assert list(runs.values()) == [1] * len(refs)


async def test_a_worker_that_stops_during_a_claim_leaves_nothing_claimed(app, runs, worker, around_calls):
    is_claiming = asyncio.Event()

    async def answer_late(connection, is_spare, arguments, send):
        answer = await send()
        if is_spare and arguments.lanes:
            is_claiming.set()
            await asyncio.sleep(0.2)
        return answer

    around_calls(answer_late)
    total = 0
    async with worker:
        while not is_claiming.is_set():
            total += len(await app.dispatch_many([Counted()] * JOBS))
            await eventually(lambda total=total: is_claiming.is_set() or len(runs) == total)
    await has_counts(app, completed=len(runs), pending=total - len(runs))
    assert not await sql(app, "SELECT FROM queuety.live WHERE attempts > 0")
