"""Acting on all that a filter matches, and on whole chains and batches."""

from datetime import UTC, datetime, timedelta

import pytest

from queuety_async import Batch, Chain
from queuety_async.admin import JobFilter, Selection, actions, search
from tests.support import counts, sql

from .jobs import Charge, Note, found


async def test_a_retry_takes_nothing_that_was_buried_after_it_was_confirmed(app, admin):
    older = await Charge("declined").dispatch(queue="slow")
    confirmed = await app.dispatch_many([Charge("declined"), Charge("declined"), Charge("expired")])
    await app.worker(["default"]).drain()
    chosen = await admin.select_to_retry(JobFilter(error="declined"))
    assert str(chosen) == "2 buried jobs with “declined” in the error"
    newer = await Charge("declined").dispatch()
    await app.worker().drain()
    assert await admin.retry_matching(chosen) == 2
    assert await found(admin, status="buried") == [older.id, confirmed[2].id, newer.id]


async def test_a_cancel_takes_no_more_than_was_confirmed(app, admin):
    (returning,) = await admin.cancel([(await Note().dispatch(tenant="acme")).id])
    await app.dispatch_many([Note()] * 3, tenant="acme")
    chosen = await admin.select_to_cancel(JobFilter(tenant="acme"))
    assert str(chosen) == "3 unfinished jobs of the tenant “acme”"
    await admin.retry([returning])
    newer = await Note().dispatch(tenant="acme")
    assert await admin.cancel_matching(chosen) == 3
    assert await found(admin, status="pending") == [returning, newer.id]


async def test_a_count_that_ran_out_of_time_takes_the_newest(app, admin, monkeypatch):
    monkeypatch.setattr(search, "FIRST_STRETCHES", (1, 1))
    refs = await app.dispatch_many([Note()] * 6)
    chosen = await admin.select_to_cancel(JobFilter(text="note"), within=0)
    assert str(chosen) == "the newest 4 unfinished jobs matching “note”"
    assert await admin.cancel_matching(chosen) == 4
    assert await found(admin, status="pending") == [ref.id for ref in refs[:2]]


async def test_bulk_actions_commit_in_batches_and_in_the_order_that_keeps_an_order_key(app, admin, monkeypatch):
    monkeypatch.setattr(actions, "BATCH", 2)
    ids = [ref.id for ref in await app.dispatch_many([Note()] * 6, in_order="key")]
    batches = "SELECT array_agg(id ORDER BY id) FROM queuety.history GROUP BY finished_at ORDER BY finished_at"
    assert await admin.cancel_matching(JobFilter(order_key="key")) == 6
    assert await sql(app, batches) == [(ids[4:],), (ids[2:4],), (ids[:2],)]
    assert await admin.retry_matching(JobFilter(order_key="key", status="cancelled")) == 6
    assert await found(admin, status="pending") == ids[:1]


async def test_what_cannot_be_retried_says_so_and_is_not_counted(app, admin):
    chain, batch = await Chain([Note(), Note()]).dispatch(), await Batch([Note()]).dispatch()
    await chain.cancel()
    await batch.cancel()
    await Charge("declined").dispatch(unique=True)
    await Charge("expired").dispatch(unique=True)
    await Note().dispatch()
    await app.worker().drain()
    await Charge("declined").dispatch(unique=True)
    can_retry = [job.can_retry for job in reversed((await admin.jobs()).jobs)]
    assert can_retry == [False, False, True, False, True, False, False]
    assert (await admin.select_to_retry(JobFilter(status="cancelled"))).count == 1
    with pytest.raises(ValueError, match="not completed ones"):
        await admin.retry_matching(JobFilter(status="completed"))


@pytest.mark.parametrize("kind", [Batch, Chain])
async def test_a_retried_flow_runs_to_its_end(app, admin, kind):
    flow = await kind([Note(), Charge("declined"), *[Note()] * 20]).dispatch()
    bystander = await Charge("declined").dispatch()
    await app.worker(concurrency=1).drain()
    assert (await admin.flow(flow.id)).can_retry
    app.state.mended = True
    assert await admin.retry_flow(flow.id) == 1
    await app.worker().drain()
    info = await admin.flow(flow.id)
    assert (info.status, info.completed, info.can_retry) == ("completed", 22, False)
    assert await found(admin, status="buried") == [bystander.id]
    assert await admin.retry_flow(flow.id) == 0


async def test_a_cancelled_flow_stays_cancelled(app, admin):
    chain = await Chain([Charge("declined"), Note()]).dispatch()
    await app.worker().drain()
    await chain.cancel()
    assert (await admin.retry_flow(chain.id), (await admin.flow(chain.id)).can_retry) == (0, False)
    assert await counts(app) == {"buried": 1, "cancelled": 1}


async def test_a_batch_whose_buried_job_was_purged_offers_no_retry(app, admin):
    batch = await Batch([Note(), Charge("declined")], allow_failures=True).dispatch()
    await app.worker().drain()
    assert (await admin.flow(batch.id)).can_retry
    await admin.purge("buried")
    assert not (await admin.flow(batch.id)).can_retry


async def test_a_buried_callback_is_named_and_retried_with_its_batch(app, admin):
    batch = await Batch([Note()], then=Charge("declined"), finally_=Note()).dispatch()
    await app.worker().drain()
    (flow,) = await admin.flows()
    assert (flow.status, flow.buried_callbacks, flow.pruned) == ("completed", ["then"], 0)
    assert await admin.retry_flow(batch.id) == 1
    assert (await admin.flow(batch.id)).buried_callbacks == []


async def test_a_flows_pages_pass_over_its_pruned_jobs(app, admin):
    batch = await Batch([Note()] * 8 + [Charge("declined")] * 3, allow_failures=True, then=Note()).dispatch()
    await app.worker().drain()
    await admin.purge("completed")
    await admin.retry([batch.jobs[9].id])
    first = await admin.flow_jobs(batch.id, limit=2)
    last = await admin.flow_jobs(batch.id, after=first.next, limit=2)
    assert [job.id for job in first.jobs + last.jobs] == [ref.id for ref in batch.jobs[8:]]
    assert (last.next, (await admin.flow(batch.id)).pruned) == (None, 8)


async def test_a_purge_takes_no_job_that_grew_old_enough_after_it_was_confirmed(app, admin):
    old, young = await app.dispatch_many([Note(), Note()])
    await sql(app, "UPDATE queuety.live SET created_at = now() - interval '2 h' WHERE id = $1", old.id)
    await sql(app, "UPDATE queuety.live SET created_at = now() - interval '61 min' WHERE id = $1", young.id)
    asked_at = datetime.now(UTC) - timedelta(minutes=5)
    assert await admin.purge(Selection(JobFilter(status="pending", older_than=3600), 1, asked_at)) == 1
    assert await found(admin) == [young.id]
