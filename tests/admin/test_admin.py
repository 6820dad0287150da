import itertools

import pytest

from queuety_async import Batch, Queuety
from queuety_async.admin import Admin, SchedulePage, scans
from tests.cli.jobs import Echo, Flaky, Limited
from tests.support import counts, eventually, has_counts, sql


async def spread_out(app):
    """Jobs of several kinds, live and finished, with ids on both sides of the boundaries of blocks."""
    for start in 4090, 8190, 50_000:
        await sql(app, f"ALTER TABLE queuety.live ALTER id RESTART {start}")
        await app.dispatch_many([Echo(), Flaky(), Echo()] * 3)
        await Echo().dispatch(queue="mail", delay=3600)
    await app.worker().drain()


async def test_paging_with_any_filter_finds_what_a_plain_query_does(app, admin):
    await spread_out(app)
    await admin.retry([4091, 8194])
    await admin.cancel([4091])
    everything = await sql(app, "SELECT id, status, queue, name FROM queuety.jobs ORDER BY id DESC")
    statuses = None, "pending", "completed", "buried", "cancelled"
    for where in itertools.product(statuses, [None, "mail"], [None, "cli.Echo", "cli.Flaky", "unknown"]):
        found, before = [], 2**62
        while before is not None:
            page = await admin.jobs(status=where[0], queue=where[1], name=where[2], before=before, limit=4)
            found += [job.id for job in page.jobs]
            before = page.next
        matches = [id for id, *has in everything if all(w in (None, h) for w, h in zip(where, has, strict=True))]
        assert found == matches, where


async def test_the_search_aid_shrinks_with_history_and_loses_no_job(app, admin):
    await spread_out(app)
    await admin.purge("completed")
    await admin.purge("buried", queue="mail")
    assert {block for (block,) in await sql(app, "SELECT block FROM queuety.blocks")} == {1, 2, 12}
    assert await admin.cancel_all("pending") == 3
    assert [job.id for job in (await admin.jobs(name="cli.Echo")).jobs] == [50_009, 8199, 4099]


async def test_bulk_actions_go_past_one_batch_and_keep_the_counts_right(app, admin):
    await app.dispatch_many([Echo()] * 2500)
    assert await admin.cancel_all("pending", queue="default") == 2500
    assert len(await admin.retry(range(1, 1201))) == 1200
    assert await admin.count(status="cancelled") == await admin.purge("cancelled") == 1300
    (queue,) = await admin.queues()
    assert (queue.counts["pending"], queue.counts["cancelled"], queue.due) == (1200, 0, 1200)


async def test_purging_the_pending_jobs_of_a_batch_ends_the_batch(app, admin):
    await Batch([Flaky(), Flaky()], finally_=Echo()).dispatch()
    assert await admin.purge("pending", queue="mail") == 2
    assert [job.name for job in (await admin.jobs()).jobs] == ["cli.Echo"]


async def test_a_batch_is_read_in_pages_and_cancelled_whole(app, admin):
    batch = await Batch([Echo(), Echo(), Echo()]).dispatch()
    first = await admin.flow_jobs(batch.id, limit=2)
    last = await admin.flow_jobs(batch.id, after=first.next, limit=2)
    assert [job.id for job in first.jobs + last.jobs] == [ref.id for ref in batch.jobs] and last.next is None
    assert await admin.cancel_flow(batch.id)
    assert (await admin.flow(batch.id)).cancelled == 3


async def test_throughput_has_every_step_and_ignores_purges(app, admin):
    await app.dispatch_many([Echo(), Echo(), Echo(), Flaky()])
    await app.worker().drain()
    await admin.purge("completed")
    await sql(app, "UPDATE queuety.job_counts SET at = at - interval '10 s'")
    steps = await admin.throughput(120)
    assert [(b.at - a.at).total_seconds() for a, b in itertools.pairwise(steps)] == [5] * 23
    assert (sum(step.finished for step in steps), sum(step.failed for step in steps)) == (3, 2)
    assert sum(step.finished for step in await admin.throughput(120, queue="mail")) == 0


async def test_a_list_carries_only_the_start_of_a_payload(app, admin):
    await Echo("x" * 100_000).dispatch()
    assert (await admin.jobs()).jobs[0].preview == '{"text":"' + "x" * 191


async def test_limits_come_in_pages_with_the_longest_line_first(app, admin):
    await app.dispatch_many([Limited("a")] * 3 + [Limited("b")] * 5 + [Limited("c%")])
    async with app.worker():
        await has_counts(app, completed=5, waiting=4)
    first, rest = await admin.limits(limit=2), await admin.limits(offset=2)
    assert [(it.key, it.used, it.waiters, it.is_full) for it in first.limits + rest.limits] == [
        ("b", 2, 3, True),
        ("a", 2, 1, True),
        ("c%", 1, 0, False),
    ]
    assert first.total == 3
    assert (await admin.limits(search="%")).limits == rest.limits


async def test_a_costly_reading_is_reused_only_when_polling_and_until_an_action(app, admin, monkeypatch):
    monkeypatch.setattr(scans, "CHEAP", 0)
    monkeypatch.setattr(scans, "REUSE_FACTOR", 1e6)
    monkeypatch.setattr(scans, "MAX_AGE", 1e6)
    polling = Admin(app, polling=True)

    async def pending():
        return [(await each.queues())[0].counts["pending"] for each in (admin, polling)]

    await Echo().dispatch()
    assert await pending() == [1, 1]
    await Echo().dispatch()
    assert await pending() == [2, 1]
    await polling.pause("default")
    assert await pending() == [2, 2]


async def test_schemas_are_administered_apart(app, admin, dsn):
    await Echo().dispatch()
    async with Queuety(dsn, schema=f"{app.schema}-B") as other:
        try:
            await Echo().dispatch()
            assert await Admin(other).purge("pending") == 1
        finally:
            await sql(other, f'DROP SCHEMA "{other.schema}" CASCADE')
    assert await counts(app) == {"pending": 1}


async def test_running_jobs_cannot_be_purged_nor_finished_ones_cancelled(admin):
    with pytest.raises(ValueError, match="cancel running jobs first"):
        await admin.purge("processing")
    with pytest.raises(ValueError, match="not buried ones"):
        await admin.cancel_all("buried")


async def test_pages_of_schedules_hold_every_rule_once(app, admin):
    app.schedule(Echo(), cron="0 3 1 1 *")
    app.schedule(Echo(), cron="0 4 1 1 *")
    async with app.worker():
        await eventually(admin.schedules)
    first, second = [each.name for each in await admin.schedules()]
    assert first == second
    for name in "é", "a b", "Z", "a":
        await app.schedules.put(name, Echo(), every=3600)
    pages = [await admin.schedule_page(limit=2)]
    while pages[-1].next is not None:
        pages.append(await admin.schedule_page(after=pages[-1].next, limit=2))
    names = [sorted(each.name for each in page.schedules) for page in pages]
    assert names == [["Z", "a"], ["a b", first, second], ["é"]]
    assert await admin.schedule_page(limit=5) == SchedulePage(await admin.schedules(), None)
