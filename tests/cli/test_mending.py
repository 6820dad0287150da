"""The commands that explain what holds jobs back, and let them go."""

import asyncio

import pytest

from queuety_async import Job, steps
from tests.support import has_counts, reaches

from .jobs import Echo, Limited


class Doomed(Job, max_attempts=1):
    async def handle(self):
        raise KeyError("region")


class Approval(Job):
    async def handle(self):
        return await steps.wait_for("approved")


async def test_a_limit_shows_its_tenants_and_a_job_when_it_will_start(app, cli):
    refs = await app.dispatch_many([Limited()] * 6, tenant="acme")
    async with app.worker():
        await has_counts(app, completed=2, waiting=4)
        one, table, job = await asyncio.gather(
            cli("limits", "--show", "supplier"), cli("limits"), cli("inspect", refs[-1].id)
        )
    assert one.row("acme") == ["acme", "4", str(refs[2].id)]
    assert "in about 120 min" in table.row("supplier") or "in about 119 min" in table.row("supplier")
    assert job.row("starts")[1].endswith("min (at the limit's rate)")
    assert "cannot be known: no live worker" in (await cli("limits", "--show", "supplier")).row("clears")[1]


async def test_blocked_keys_are_listed_until_they_are_let_pass(app, cli):
    head, _ = await app.dispatch_many([Doomed(), Echo()], in_order="endpoint 7")
    await app.worker().drain()
    row = (await cli("blocked")).row("endpoint 7")
    assert (row[1:3], row[-1]) == (["1", str(head.id)], "KeyError: 'region'")
    await cli("unblock", "endpoint 7")
    assert await cli.json("blocked") == []


async def test_a_signal_is_sent_once_and_one_that_is_not_awaited_is_pointed_out(app, cli):
    async with app.worker():
        await reaches(ref := await Approval().dispatch(), "waiting")
        assert "It waits for 'approved'" in (await cli("signal", ref.id, "aproved")).err
        assert "already has" in await cli.refuses("signal", ref.id, "aproved")
        assert "must be JSON" in await cli.refuses("signal", ref.id, "approved", "yes")
        assert (await cli("signal", ref.id, "approved", '{"by": "ada"}')).err == ""
        assert await ref.result(30) == {"by": "ada"}
    assert "has ended" in await cli.refuses("signal", ref.id, "approved")


async def test_a_schedule_is_run_paused_and_resumed_and_its_problem_is_told(app, cli):
    await app.schedules.put("totals", Doomed(), cron="0 3 1 1 *", timezone="Europe/Helsinki")
    await app.schedules.put("other", Echo("hello"), every=3600)
    assert (await cli("schedules", "--run-now", "totals")).out == "Dispatched job 1.\n"
    await app.worker().drain()
    table = await cli("schedules", "--troubled")
    assert "03:00:00 EET" in table.row("Helsinki")[3] and "other" not in table.out
    assert table.row("KeyError") == ["totals", "its last job was buried: KeyError: 'region'"]
    await cli("schedules", "--pause", "other")
    assert (await cli("schedules", "OTH")).row("other")[3:] == ["paused", '{"text": "hello"}']
    assert "Resumed" in (await cli("schedules", "--resume", "other")).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("schedules --pause nope", "no schedule 'nope'"),
        ("schedules --pause a --run-now a", "only one of"),
        ("limits --show nope", "no limit in use"),
        ("signal 7 go", "no job 7"),
    ],
)
async def test_a_bad_request_is_one_line(app, cli, arguments, cause):
    assert cause in await cli.refuses(*arguments.split())
