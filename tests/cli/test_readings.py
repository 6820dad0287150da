import asyncio

import pytest

from queuety_async import Batch, Chain
from tests.support import eventually, reaches

from .jobs import Echo, Flaky, Held, Limited

HOSTILE = "[bold red]x[/] \x1b[2J\x9b\x07 \u202e"


async def test_status_counts_each_queue_with_its_oldest_due_job_and_workers(app, admin, cli):
    await app.dispatch_many([Echo(), Echo(), Flaky()])
    await app.worker().drain()
    await Echo().dispatch(queue="slow")
    await Echo().dispatch(queue="later", delay=3600)
    await admin.pause("slow")
    async with app.worker(["mail"], concurrency=7):
        table, counts = await asyncio.gather(cli("status"), cli.json("status"))
    assert counts == await app.stats()
    assert table.row("mail") == ["mail", "0", "0", "0", "0", "1", "1"]
    assert table.row("later") == ["later", "1", "0", "0", "0", "0", "0"]
    assert table.row("slow (paused)")[-2].endswith(" s")
    assert "1 live worker, with room for 7 jobs" in table.out


async def test_list_filters_and_pages(app, cli):
    one, two, flaky = await app.dispatch_many([Echo("one"), Echo("two"), Flaky()])
    await app.worker().drain()
    pending = await Echo("three").dispatch()

    async def ids(*arguments):
        return [job["id"] for job in await cli.json("list", *arguments)]

    assert await ids("--status", "completed") == [two.id, one.id]
    assert await ids("--name", "cli.Echo", "--queue", "default", "--before", two.id) == [one.id]
    table = await cli("list", "--limit", 2)
    assert table.row("pending")[-1] == '{"text":"three"}'
    assert table.row("buried")[-1] == "ValueError: boom on attempt 2"
    assert [line.split()[0] for line in table.out.splitlines()] == ["id", str(pending.id), str(flaky.id)]
    assert f"--before {flaky.id}" in table.err


async def test_inspect_shows_the_payload_and_each_traceback(app, cli):
    ref = await Flaky("no route").dispatch()
    await app.worker().drain()
    text, fields = await asyncio.gather(cli("inspect", ref.id), cli.json("inspect", ref.id))
    assert '"text": "no route"' in text.out
    assert text.out.count("Traceback (most recent call last)") == 2
    assert "no route on attempt 1" in text.out and "no route on attempt 2" in text.out
    assert (fields["status"], fields["payload"], len(fields["errors"])) == ("buried", {"text": "no route"}, 2)


async def test_a_waiting_job_says_why_and_limits_says_when_it_opens(app, cli):
    refs = await app.dispatch_many([Limited() for _ in range(5)])
    async with app.worker():
        await reaches(refs[-1], "waiting")
        await reaches(refs[1], "completed")
    text, table, (limit,) = await asyncio.gather(cli("inspect", refs[-1].id), cli("limits"), cli.json("limits"))
    assert text.row("reason")[1] == "RateLimited 'supplier': 2 per 3600 s"
    assert text.row("opens")[1].endswith(" min")
    assert table.row("supplier")[:5] == ["RateLimited", "supplier", "2 per 3600 s", "2", "3"]
    assert 3400 < limit["opens_in"] <= 3600


async def test_limits_names_the_holder_of_each_kind_of_lock(app, admin, cli, journal):
    holders = await app.dispatch_many([Held("unique"), Held("queued"), Held("overlap")])
    async with app.worker(shutdown_grace=0):
        await journal.wait("start", 3)
        for waiter in await app.dispatch_many([Held("queued"), Held("overlap")]):
            await reaches(waiter, "waiting")

        async def reported():
            return (await admin.limits()).total == 3

        await eventually(reported)
        table = await cli("limits")
    for key, holder, waiters in zip(["solo", "in turn", "supplier"], holders, "011", strict=True):
        assert table.row(key)[3:6] == ["1", f"job {holder.id} on worker 1", waiters]
    assert table.row("solo")[-1] == "when a job ends"
    assert table.row("supplier")[-1].startswith("within ")


async def test_workers_and_health_tell_a_live_worker_from_a_killed_one(admin, cli, workers):
    worker = await workers.start("--queue", "mail", "--concurrency", "3")
    table, (listed,), health = await asyncio.gather(cli("workers"), cli.json("workers"), cli("health"))
    assert table.row("alive")[3:6] == [str(worker.pid), "mail", "0/3"]
    assert listed["pid"] == worker.pid and "cli.Echo" in listed["names"]
    assert "Healthy" in health.out
    worker.kill()

    async def gone():
        return not (await admin.workers())[0].alive

    await eventually(gone)
    assert "no live worker" in await cli.refuses("health")
    assert (await cli("workers")).row("mail")[1] == "lost"


async def test_schedules_lists_what_workers_declare(app, cli):
    app.schedule(Echo(), cron="0 3 1 1 *", name="new year")
    async with app.worker():
        table, (listed,) = await asyncio.gather(cli("schedules"), cli.json("schedules"))
    assert "-01-01 03:00:00 UTC" in table.row("new year")[3]
    assert (listed["job"], listed["active"]) == ("cli.Echo", True)


async def test_schedules_come_in_pages_unless_a_script_asks_for_all(app, cli):
    for n in range(101):
        await app.schedules.put(f"report {n:03}", Echo(), every=3600)
    table = await cli("schedules")
    assert (table.out.count("report"), table.err) == (100, "There are more: add --after 'report 099'\n")
    assert [each["name"] for each in await cli.json("schedules", "--after", "report 099")] == ["report 100"]
    assert len(await cli.json("schedules")) == 101
    assert "limit" in await cli.refuses("schedules", "--limit", 0)


async def test_chains_and_batches_are_listed_and_shown_on_their_jobs(app, cli):
    chain = await Chain([Flaky(), Echo()]).dispatch()
    batch = await Batch([Echo(), Echo()]).dispatch()
    await app.worker().drain()
    text, table, listed = await asyncio.gather(cli("inspect", chain.jobs[1].id), cli("flows"), cli.json("flows"))
    assert text.row("part of")[1].startswith(f"chain {chain.id} ")
    assert "retry it for the chain to go on" in text.out
    assert table.row("chain")[3:8] == ["blocked", "2", "0", "1", "1"]
    assert [(flow["id"], flow["status"]) for flow in listed] == [(batch.id, "completed"), (chain.id, "blocked")]


async def test_markup_and_terminal_escapes_show_as_text(app, cli):
    flaky, _ = await app.dispatch_many([Flaky(HOSTILE), Limited(HOSTILE)], queue="[blink]q")
    await app.worker().drain()
    commands = ["list"], ["inspect", flaky.id], ["inspect", flaky.id, "--json"], ["limits"]
    for result in await asyncio.gather(*(cli(*command) for command in commands)):
        assert "[bold red]x[/] \\" in result.out
        assert not set(result.out) & set("\x1b\x9b\x07\u202e")
    assert "[blink]q" in (await cli("status")).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect 404", "there is no job 404"),
        ("inspect abc", "'abc' is not a valid integer"),
        ("inspect 99999999999999999999", "a job's id must be from"),
        ("list --status done", "choose from pending, waiting"),
        ("list --queue nope", "there is no queue 'nope'"),
        ("list --limit 0", "limit must be from 1"),
    ],
)
async def test_an_unknown_id_status_or_queue_is_one_line(app, cli, arguments, cause):
    assert cause in await cli.refuses(*arguments.split())
