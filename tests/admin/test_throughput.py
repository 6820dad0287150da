"""The counts behind the chart, which are kept in longer steps as they age."""

from tests.support import sql

DAY = 86_400
# One job every 20 s for nine days, from ten seconds ago.
NINE_DAYS = """INSERT INTO queuety.job_counts (at, queue, status, n)
    SELECT now() - n * interval '1 s', 'default', 'completed', 1 FROM generate_series(10, 9 * 86400, 20) n"""


async def test_compacting_changes_no_chart_and_no_total_and_keeps_few_rows(app, admin):
    async def charts():
        spans = 900, 3600, DAY, 7 * DAY
        return {(step.at, step.seconds): step.finished for span in spans for step in await admin.throughput(span)}

    await sql(app, NINE_DAYS)
    before, (queue,) = await charts(), await admin.queues()
    for _ in range(2):
        await app.db.fetch("compact_job_counts")
    after = await charts()
    assert len(both := before.keys() & after.keys()) > 400
    assert [step for step in both if before[step] != after[step]] == []
    assert (await admin.queues())[0].counts == queue.counts
    assert len(await sql(app, "SELECT FROM queuety.job_counts")) < 300


async def test_the_longest_span_is_a_week_and_ends_with_the_step_in_progress(app, admin):
    await sql(app, NINE_DAYS)
    await app.db.fetch("compact_job_counts")
    steps = await admin.throughput(30 * DAY)
    assert (len(steps), {step.seconds for step in steps}) == (84, {7200})
    assert {step.finished for step in steps[:-2]} == {360}
    ((now,),) = await sql(app, "SELECT now()")
    assert 0 <= (now - steps[-1].at).total_seconds() < 7200 + 60
