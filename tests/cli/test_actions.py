import pytest

from queuety_async import Chain
from tests.support import counts, has_counts, reaches, sql

from .jobs import Echo, Flaky, Guarded, Held


async def test_a_retried_job_keeps_its_id_and_errors_and_gets_fresh_attempts(app, cli, journal):
    ref = await Flaky().dispatch()
    async with app.worker():
        await reaches(ref, "buried")
        journal.release("fixed")
        assert (await cli("retry", ref.id)).out == "Retried 1 job.\n"
        info = await reaches(ref, "completed")
    assert (info.attempts, len(info.errors)) == (1, 2)
    assert await sql(app, "SELECT claims FROM queuety.jobs") == [(3,)]
    assert (await app.stats())["mail"]["buried"] == 0


async def test_retry_buried_takes_only_what_the_filter_selects(app, cli):
    await app.dispatch_many([Flaky(), Flaky(), Echo()])
    await Flaky().dispatch(queue="other")
    await app.worker().drain()
    assert (await cli("retry", "--buried", "--queue", "mail")).out == "Retried 2 jobs.\n"
    assert await counts(app) == {"pending": 2, "buried": 1, "completed": 1}


async def test_retry_does_what_it_can_and_explains_the_rest(app, cli):
    buried, completed = await app.dispatch_many([Flaky(), Echo()])
    await app.worker().drain()
    error = await cli.refuses("retry", buried.id, completed.id, 404)
    assert f"job {completed.id} is completed, so it cannot be retried; there is no job 404" in error
    assert await counts(app) == {"pending": 1, "completed": 1}


async def test_a_cancelled_link_of_a_chain_is_not_retried_out_of_its_turn(app, cli):
    chain = await Chain([Echo(), Echo()]).dispatch()
    await chain.jobs[1].cancel()
    assert f"part of chain {chain.id}" in await cli.refuses("retry", chain.jobs[1].id)


async def test_cancel_stops_a_running_job_and_a_pending_one(app, cli, journal):
    running, later = await Held().dispatch(), await Echo().dispatch(delay=3600)
    async with app.worker():
        await journal.wait("start")
        assert (await cli("cancel", running.id, later.id)).out == "Cancelled 2 jobs.\n"
        await has_counts(app, cancelled=2)


async def test_cancelling_in_bulk_asks_first(app, cli):
    await app.dispatch_many([Echo(), Flaky(), Flaky()])
    result = await cli("cancel", "--status", "pending", "--name", "cli.Flaky", input="y\n")
    assert "Cancel 2 pending jobs named “cli.Flaky”?" in result.err
    assert await counts(app) == {"pending": 1, "cancelled": 2}


async def test_purge_asks_first_and_spares_buried_and_unfinished_jobs(app, cli):
    await app.dispatch_many([Echo(), Echo(), Flaky()])
    await app.worker().drain()
    await Echo().dispatch()
    for answer in "", "n\n":
        result = await cli.run("purge", input=answer)
        assert (
            result.code == 1
            and "Delete 2 completed, skipped or cancelled jobs?" in result.err
            and "--yes" in result.err
        )
    assert (await cli("purge", "--older-than", "1h", "--yes")).out == "Deleted 0 jobs.\n"
    assert "Deleted 2 jobs." in (await cli("purge", input="y\n")).out
    assert await counts(app) == {"pending": 1, "buried": 1}
    assert (await cli("purge", "-s", "buried", "-s", "pending", "--yes")).out == "Deleted 2 jobs.\n"
    assert await app.stats() == await counts(app) == {}


async def test_a_paused_queue_starts_nothing_until_it_is_resumed(app, cli):
    await cli("pause", "reports", "--force")
    held = await Echo().dispatch(queue="reports")
    async with app.worker():
        await (await Echo().dispatch()).result()
        info = await held.info()
        assert (info.status, info.reason) == ("pending", "the queue is paused")
        assert (await cli("pause", "reports")).out == "reports was already paused.\n"
        assert (await cli("resume", "reports")).out == "Resumed reports.\n"
        await reaches(held, "completed")


@pytest.mark.parametrize("key", ["api", "\x1b" + "long " * 100])
async def test_resetting_a_throttle_wakes_its_waiters(app, cli, journal, key):
    async with app.worker():
        await reaches(await Guarded(key=key).dispatch(), "waiting")
        await app.dispatch_many([Guarded(key=key) for _ in range(3)])
        await has_counts(app, waiting=4)
        (limit,) = await cli.json("limits")
        assert (limit["used"], limit["waiters"], limit["is_full"]) == (1, 4, True)
        journal.release("fixed")
        await cli("limits", "--reset", limit["key"])
        await has_counts(app, completed=4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("retry", "give either job ids, or --buried"),
        ("cancel 1 --queue mail", "give either job ids, or --status"),
        ("cancel 404", "there is no job 404"),
        ("purge --queue nope --yes", "there is no queue 'nope'"),
        ("purge --status processing", "is not one of"),
        ("purge --older-than soon", "not a duration"),
        ("pause nope", "add --force"),
        ("resume nope", "there is no queue 'nope'"),
        ("limits --reset nope", "no throttle in use has the key 'nope'"),
    ],
)
async def test_a_bad_action_is_one_line(app, cli, arguments, cause):
    assert cause in await cli.refuses(*arguments.split())


async def test_retry_says_when_a_twin_holds_a_jobs_unique_key(app, cli):
    buried = await Flaky().dispatch(unique=True)
    await app.worker().drain()
    await Flaky().dispatch(unique=True)
    assert f"job {buried.id} has an unfinished twin" in await cli.refuses("retry", buried.id)
    assert "Retried 0 jobs.\nLeft 1 job whose unique key" in (await cli("retry", "--buried")).out
    assert await counts(app) == {"pending": 1, "buried": 1}


async def test_unblock_lets_a_keys_jobs_pass_the_buried_one(app, cli):
    await app.dispatch_many([Flaky(), Echo()], in_order="endpoint:7")
    await app.worker().drain()
    assert await counts(app) == {"buried": 1, "waiting": 1}
    await cli("unblock", "endpoint:7")
    assert await counts(app) == {"buried": 1, "pending": 1}
    assert "no buried job blocks the key 'endpoint:7'" in await cli.refuses("unblock", "endpoint:7")
    assert "key must not be empty" in await cli.refuses("unblock", "")
