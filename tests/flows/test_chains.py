"""Chains: order, what each kind of ending does to the rest, crashes, and pruning."""

import asyncio
import signal

import asyncpg
import pytest

from queuety_async import Chain, FlowNotFound, Job, NoResult, PayloadError, Skip, current_batch, current_job
from queuety_async.admin import Admin
from queuety_async.flows import flow_of, recent_flows
from queuety_async.middleware import RateLimited
from tests.support import counts, eventually, has_counts, held_until, note, reaches, sql


class Step(Job, max_attempts=1, backoff=0):
    tag: str
    does: str = "complete"

    async def handle(self):
        note("start", tag=self.tag)
        if self.does == "wait":
            await held_until()
        elif self.does == "skip":
            raise Skip("nothing to do")
        elif self.does == "fail until released":
            async with asyncio.timeout(0.001):
                await held_until()
        elif self.does == "fail once" and current_job().attempt == 1:
            raise ConnectionError("the supplier is down")
        elif self.does == "read its batch":
            await current_batch()
        note("end", tag=self.tag)
        return self.tag


class LimitedStep(Step):
    def middleware(self):
        return [RateLimited(1, 0.1)]


def started(journal):
    return "".join(entry["tag"] for entry in journal("start"))


async def statuses(ref):
    return [(await job.info()).status for job in ref.jobs]


async def blocked_chain(app):
    ref = await Chain([Step("a"), Step("b", "fail until released"), Step("c"), Step("d")]).dispatch()
    await app.worker().drain()
    return ref


async def test_each_job_starts_when_the_one_before_completes(app, journal):
    ref = await Chain([Step("a", "wait"), Step("b"), Step("c")], name="nightly").dispatch()
    async with app.worker():
        await journal.wait("start")
        assert await statuses(ref) == ["processing", "waiting", "waiting"]
        assert (await ref.jobs[1].info()).reason == f"waits for the job before it in chain {ref.id}"
        journal.release()
        assert await ref.jobs[-1].result(30) == "c"
    info = await ref.info()
    assert (info.kind, info.name, info.status, info.completed, info.progress) == ("chain", "nightly", "completed", 3, 1)
    assert started(journal) == "abc"
    assert journal.most_at_once() == 1


async def test_a_failed_attempt_or_a_wait_at_a_limit_does_not_let_the_next_job_past(app, journal):
    await Chain([Step("a", "fail once"), *map(LimitedStep, "bcd"), Step("e")]).dispatch(max_attempts=2)
    await app.worker().drain()
    assert started(journal) == "aabcde"


async def test_a_delay_puts_off_only_the_first_job(app, journal):
    ref = await Chain([Step("a"), Step("b")]).dispatch(delay=3600, queue="slow", priority=4)
    await app.worker().drain()
    assert await statuses(ref) == ["pending", "waiting"]
    await sql(app, "UPDATE queuety.live SET run_at = now() WHERE status = 'pending'")
    await app.worker(["slow"]).drain()
    assert started(journal) == "ab"


async def test_the_rest_wait_behind_a_buried_job_and_go_on_when_it_is_retried(app, journal):
    ref = await blocked_chain(app)
    buried, last = ref.jobs[1], ref.jobs[3]
    assert await statuses(ref) == ["completed", "buried", "waiting", "waiting"]
    assert f"job {buried.id}, earlier in chain {ref.id}, was buried: retry it" in (await last.info()).reason
    assert (await ref.wait(30)).status == "blocked"

    journal.release()
    await Admin(app).retry([buried.id])
    assert "buried" not in (await last.info()).reason
    await app.worker().drain()
    info = await ref.info()
    assert (info.status, info.completed, info.buried, started(journal)) == ("completed", 4, 0, "abbcd")


async def test_deleting_a_buried_job_cancels_the_rest(app, journal):
    ref = await blocked_chain(app)
    await Admin(app).purge("buried")
    assert await counts(app) == {"completed": 1, "cancelled": 2}
    assert "was buried and deleted" in (await ref.jobs[3].info()).reason
    assert (await ref.info()).status == "failed"


async def test_a_skipped_job_cancels_the_rest_with_the_reason(app, journal):
    ref = await Chain([Step("a"), Step("b", "skip"), Step("c"), Step("d")]).dispatch()
    await app.worker().drain()
    assert await statuses(ref) == ["completed", "skipped", "cancelled", "cancelled"]
    with pytest.raises(NoResult, match=f"job {ref.jobs[1].id}, earlier in chain {ref.id}, was skipped"):
        await ref.jobs[3].result()
    assert (await ref.info()).status == "cancelled"


async def test_cancelling_a_job_cancels_those_after_it_and_not_those_before(app, journal):
    ref = await Chain(map(Step, "abcd")).dispatch()
    await ref.jobs[2].cancel()
    await app.worker().drain()
    assert await statuses(ref) == ["completed", "completed", "cancelled", "cancelled"]
    assert (await ref.jobs[3].info()).reason == f"job {ref.jobs[2].id}, earlier in chain {ref.id}, was cancelled"


async def test_a_cancelled_job_cannot_be_retried_out_of_its_turn(app, journal):
    ref = await Chain(map(Step, "abc")).dispatch()
    await ref.jobs[1].cancel()
    assert await Admin(app).retry(job.id for job in ref.jobs) == []
    assert await statuses(ref) == ["pending", "cancelled", "cancelled"]


async def test_cancelling_a_chain_stops_its_running_job(app, journal):
    ref = await Chain([Step("a", "wait"), Step("b")]).dispatch()
    async with app.worker():
        await journal.wait("start")
        assert await ref.cancel()
        assert (await ref.wait(30)).status == "cancelled"
    assert await statuses(ref) == ["cancelled", "cancelled"]
    assert not await ref.cancel()


async def test_a_chain_keeps_its_order_when_other_dispatches_take_ids_in_between(app, journal):
    await sql(app, "ALTER TABLE queuety.live ALTER id SET INCREMENT BY 2")
    ref = await Chain([Step("a"), Step("b"), Step("c", "skip"), Step("d"), Step("e")]).dispatch()
    await sql(app, "ALTER TABLE queuety.live ALTER id RESTART WITH 2")
    plain = await app.dispatch_many([Step("")] * 4)
    await app.worker().drain()
    assert (started(journal), await counts(app)) == ("abc", {"completed": 6, "skipped": 1, "cancelled": 2})
    assert await app.flow(ref.id).job_ids(after=1, limit=3) == [3, 5, 7]
    assert (await ref.info()).completed == 2
    assert [await flow_of(app, job.id) for job in plain] == [None] * 4


async def test_many_chains_keep_their_order_on_workers_of_which_one_is_killed(app, workers, journal):
    first, *_ = await workers.start_many(1, "--concurrency", "10")
    chains = [Chain([Step(f"{n}.{k}", "wait" if k == 2 else "complete") for k in range(5)]) for n in range(30)]
    refs = await asyncio.gather(*(chain.dispatch() for chain in chains))
    await workers.start_many(2)
    await has_counts(app, completed=60, processing=30, waiting=60)
    first.send_signal(signal.SIGKILL)
    await first.exited()
    journal.release()
    assert {(await ref.wait(60)).completed for ref in refs} == {5}
    ends = [entry["tag"].split(".") for entry in journal("end")]
    assert {"".join(k for chain, k in ends if chain == str(n)) for n in range(30)} == {"01234"}


async def test_a_job_that_is_cancelled_as_the_one_before_completes_causes_no_deadlock(app, dsn, journal):
    ref = await Chain([Step("a", "wait"), Step("b"), Step("c")]).dispatch()
    connection = await asyncpg.connect(dsn)
    blocked = "SELECT 1 FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))"
    async with app.worker():
        async with connection.transaction():
            await connection.fetch(app.db.sql["cancel"], [ref.jobs[1].id], "no longer wanted")
            journal.release()
            await eventually(lambda: sql(app, blocked, connection.get_server_pid()))
        await reaches(ref.jobs[0], "completed")
    await connection.close()
    assert await statuses(ref) == ["completed", "cancelled", "cancelled"]


async def test_a_chain_is_pruned_with_its_last_job_and_kept_while_it_is_blocked(app, journal):
    done = await Chain([Step("x"), Step("y")]).dispatch()
    blocked = await blocked_chain(app)
    await app.db.fetch("prune_history", 0)
    with pytest.raises(FlowNotFound, match="pruned"):
        await done.info()
    assert [(info.id, info.completed) for info in await recent_flows(app)] == [(blocked.id, 1)]

    journal.release()
    await Admin(app).retry_buried()
    await app.worker().drain()
    assert (await blocked.info()).completed == 4
    await app.db.fetch("prune_history", 0)
    assert await recent_flows(app) == await sql(app, "SELECT * FROM queuety.flow_spans") == []


async def test_a_job_of_a_chain_has_no_current_batch(app, journal):
    ref = await Chain([Step("a", "read its batch")]).dispatch()
    await app.worker().drain()
    assert "is not part of a batch" in (await ref.jobs[0].info()).errors[0].message


async def test_an_empty_chain_is_finished_at_once(app):
    assert (await (await Chain([]).dispatch()).info()).status == "completed"


async def test_bad_input_is_refused_and_stores_nothing(app):
    with pytest.raises(TypeError, match="takes a list of jobs"):
        Chain(Step("a"))
    with pytest.raises(TypeError, match="must be an instance of a Job subclass"):
        Chain([Step])
    with pytest.raises(TypeError, match="not a chain"):
        Chain([Chain([])])
    with pytest.raises(ValueError, match="at most 100,000 jobs"):
        Chain([Step("a")] * 100_001)
    with pytest.raises(ValueError, match="name must not contain control"):
        Chain([], name="a\0")
    with pytest.raises(TypeError, match="a chain has no option unique"):
        await Chain([Step("a")]).dispatch(unique=True)
    with pytest.raises(PayloadError, match="tag"):
        await Chain([Step("a"), Step(7)]).dispatch()
    assert (await counts(app), await recent_flows(app)) == ({}, [])
