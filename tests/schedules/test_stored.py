"""Stored schedules, which any process may put, pause, resume, run and delete."""

import asyncio
from time import monotonic
from zoneinfo import ZoneInfo

import pytest

from queuety_async import Job, PayloadError
from queuety_async.schedules import ScheduleNotFound, list_schedules, ticker
from tests.flows.test_batches import transaction_of
from tests.support import counts, eventually, sql

from .test_schedules import DAY, HOUR, NOON, Deployment, Report


class Sync(Job, tenant="shop {shop}", in_order="sync {shop}", retry_for=60, expires=600):
    shop: int

    async def handle(self): ...


@pytest.fixture
async def deployment(app):
    deployment = Deployment(app)
    await deployment.set_clock(NOON)
    return deployment


async def test_any_worker_ticks_a_stored_schedule_in_its_own_time_zone(app, deployment):
    for zone in "Europe/Helsinki", "America/New_York":
        await app.schedules.put(zone, Report(zone), cron="0 15 * * *", timezone=zone)
    others = deployment.version(), deployment.version()
    assert await deployment.at(NOON + HOUR, *others) == ["Europe/Helsinki"]
    assert await deployment.at(NOON + 8 * HOUR, *others) == ["America/New_York"]
    assert await deployment.at(NOON + 30 * DAY, *others) == ["America/New_York", "Europe/Helsinki"]


async def test_putting_again_replaces_the_job_and_loses_no_due_tick(app, deployment):
    await app.schedules.put("report", Report("old"), every=HOUR)
    await deployment.set_clock(NOON + HOUR)
    await app.schedules.put("report", Report("new"), every=HOUR)
    assert await deployment.at(NOON + HOUR, app) == ["new"]


async def test_a_changed_rule_replaces_the_old_one_and_keeps_the_last_run(app, deployment, journal):
    await app.schedules.put("report", Report("a\0b"), every=HOUR)
    await deployment.set_clock(NOON + HOUR)
    await app.worker().drain()
    await app.schedules.put("report", Report("a\0b"), cron="0 3 * * *", timezone="Asia/Tokyo")
    (info,) = await list_schedules(app)
    assert (info.timezone, info.next_run, info.payload) == ("Asia/Tokyo", NOON + 6 * HOUR, {"tag": "a\0b"})
    assert (info.last_run, info.last_status, info.stored, info.active) == (NOON + HOUR, "completed", True, True)
    assert await deployment.at(NOON + 2 * HOUR, app) == []


@pytest.mark.parametrize("kind", ["stored", "declared"])
async def test_a_paused_schedule_does_not_tick_and_resumes_without_catching_up(app, deployment, kind):
    if kind == "stored":
        worker = deployment.version()
        await app.schedules.put("report", Report(), every=HOUR)
    else:
        worker = deployment.version(("", {"every": HOUR, "name": "report"}))
        await deployment.at(NOON, worker)
    assert [await app.schedules.pause("report") for _ in range(2)] == [True, False]
    assert await deployment.at(NOON + 2 * HOUR, worker) == []
    info = await app.schedules.get("report")
    assert (info.paused, info.active) == (True, False)
    assert [await app.schedules.resume("report") for _ in range(2)] == [True, False]
    assert await deployment.at(NOON + 2 * HOUR, worker) == []
    assert await deployment.at(NOON + 3 * HOUR, worker) == [""]


async def test_an_edit_leaves_a_schedule_paused_and_deleting_ends_it(app, deployment):
    await app.schedules.put("report", Report(), every=DAY)
    await app.schedules.pause("report")
    await app.schedules.put("report", Report(), every=HOUR)
    assert await deployment.at(NOON + HOUR, app) == []
    await app.schedules.resume("report")
    assert [await app.schedules.delete("report") for _ in range(2)] == [True, False]
    assert (await deployment.at(NOON + DAY, app), await list_schedules(app)) == ([], [])


async def test_run_now_leaves_the_next_run_and_a_unique_tick_is_shown_as_left_out(app, deployment):
    await app.schedules.put("report", Report(), every=HOUR, unique=True)
    ref, twin = await app.schedules.run_now("report"), await app.schedules.run_now("report")
    assert (ref.created, twin.created, twin) == (True, False, ref)
    assert (await app.schedules.get("report")).next_run == NOON + HOUR
    await deployment.set_clock(NOON + HOUR)
    await app.worker(["idle"]).drain()
    info = await app.schedules.get("report")
    assert (info.left_out, info.last_job, info.last_status, info.last_run) == (True, ref.id, "pending", NOON)
    await ref.cancel()
    assert await deployment.at(NOON + 2 * HOUR, app) == [""]
    assert not (await app.schedules.get("report")).left_out


@pytest.mark.parametrize("kind", ["stored", "declared"])
async def test_tenants_order_and_deadlines_reach_the_job(app, deployment, kind):
    worker = deployment.version()
    given = {"tenant": "t", "in_order": "k", "block_on_burial": False, "retry_for": 5, "expires": 60}
    for shop, options in enumerate([{}, given]):
        if kind == "stored":
            await app.schedules.put(str(shop), Sync(shop), every=HOUR, **options)
        else:
            worker.schedule(Sync(shop), every=HOUR, **options)
    await deployment.at(NOON, worker)
    await deployment.set_clock(NOON + HOUR)
    await worker.worker().drain()
    columns = "status, tenant, order_key, block_on_burial, retry_for, date_part('epoch', expires_at - run_at)"
    assert await sql(app, f"SELECT {columns} FROM queuety.history ORDER BY tenant") == [
        ("completed", "shop 0", "sync 0", True, 60, 600),
        ("completed", "t", "k", False, 5, 60),
    ]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "postgresql+asyncpg", "postgresql+psycopg"])
async def test_changes_commit_or_roll_back_with_the_callers_transaction(app, dsn, driver):
    async def change(connection):
        await app.schedules.put("new", Report("100%"), cron="@daily", connection=connection)
        assert await app.schedules.pause("new", connection=connection)
        assert await app.schedules.resume("paused", connection=connection)
        assert await app.schedules.delete("old", connection=connection)

    async def state():
        return {info.name: info.paused for info in await list_schedules(app)}

    for name in "old", "paused":
        await app.schedules.put(name, Report(), every=HOUR)
    await app.schedules.pause("paused")
    with pytest.raises(ZeroDivisionError):
        async with transaction_of(driver, dsn) as connection:
            await change(connection)
            raise ZeroDivisionError
    assert await state() == {"old": False, "paused": True}
    async with transaction_of(driver, dsn) as connection:
        await change(connection)
    assert await state() == {"new": True, "paused": False}


async def test_a_schedule_that_an_open_transaction_is_editing_holds_up_no_other(app, deployment, connection):
    worker = deployment.version(("declared", {"every": HOUR, "name": "declared"}))
    await deployment.at(NOON, worker)
    for name in "edited", "other":
        await app.schedules.put(name, Report(name), every=HOUR)
    async with connection.transaction():
        await app.schedules.put("edited", Report("new"), every=HOUR, connection=connection)
        await app.schedules.pause("declared", connection=connection)
        assert await deployment.at(NOON + HOUR, worker) == ["other"]
    assert await deployment.at(NOON + HOUR, worker) == ["new"]


async def test_a_running_worker_follows_an_edit(app, journal):
    async with app.worker():
        await app.schedules.put("report", Report(), cron="@yearly")
        await app.schedules.put("report", Report(), every=0.05)
        edited_at = monotonic()
        first, *_ = await journal.wait("run")
    # The bound is a second, and the rest is for a loaded machine.
    assert first["at"] - edited_at < 5


async def test_racing_workers_dispatch_each_of_many_due_schedules_once(app, deployment, monkeypatch):
    monkeypatch.setattr(ticker, "BATCH", 7)
    await asyncio.gather(*(app.schedules.put(str(n), Report(str(n)), every=HOUR, unique=n % 2 > 0) for n in range(100)))
    async with deployment.version().worker(["idle"]), deployment.version().worker(["idle"]):
        await deployment.set_clock(NOON + HOUR)
        await eventually(lambda: sql(app, "SELECT 1 FROM queuety.schedules HAVING count(last_job) = 100"))
    assert await counts(app) == {"pending": 100}
    for info in await list_schedules(app):
        assert (await app.job(info.last_job).info()).payload == {"tag": info.name}
    await sql(app, "DELETE FROM queuety.live")
    assert len(await deployment.at(NOON + 2 * HOUR, app)) == 100


async def test_a_refused_job_or_an_unknown_time_zone_stops_no_other_schedule(app, deployment, caplog):
    for name in "fine", "refused", "unreadable":
        await app.schedules.put(name, Report(name), cron="@hourly")
    await sql(app, "ALTER TABLE queuety.live ADD CONSTRAINT picky CHECK (payload NOT LIKE '%refused%')")
    await sql(app, "UPDATE queuety.schedule_rules SET rule = '0 * * * * Mars/Olympus' WHERE name = 'unreadable'")
    assert await deployment.at(NOON + HOUR, app) == ["fine"]
    assert "picky" in (await app.schedules.get("refused")).error
    assert caplog.text.count("timezone 'Mars/Olympus' is not known") == 1


async def test_a_name_is_either_declared_or_stored(app, deployment, caplog):
    declaring = deployment.version(("declared", {"every": HOUR, "name": "report"}))
    await deployment.at(NOON, declaring)
    with pytest.raises(ValueError, match="is declared with"):
        await app.schedules.put("report", Report("stored"), every=HOUR)
    with pytest.raises(ValueError, match="is declared with"):
        await app.schedules.delete("report")
    await sql(app, "UPDATE queuety.schedule_rules SET seen_at = now() - interval '1 h'")
    await app.schedules.put("report", Report("stored"), every=HOUR)
    assert await deployment.at(NOON + HOUR, declaring) == ["stored"]
    assert "a stored one has that name" in caplog.text


async def test_stored_schedules_are_never_forgotten_and_are_listed_in_pages(app):
    for name in "a", "a b", "b":
        await app.schedules.put(name, Report(), every=HOUR)
    await app.db.fetch("forget_schedules", 0)
    pages = [await list_schedules(app, after=after, limit=1) for after in (None, "a", "a b", "b")]
    assert [[info.name for info in page] for page in pages] == [["a"], ["a b"], ["b"], []]


async def test_bad_input_is_refused_and_stores_nothing(app):
    for method in app.schedules.pause, app.schedules.resume, app.schedules.run_now, app.schedules.get:
        with pytest.raises(ScheduleNotFound, match="no schedule 'nightly'"):
            await method("nightly")
    with pytest.raises(ValueError, match="name must not contain control"):
        await app.schedules.put("a\0b", Report(), every=5)
    with pytest.raises(ValueError, match="bad minute"):
        await app.schedules.put("a", Report(), cron="61 * * * *", timezone=ZoneInfo("UTC"))
    with pytest.raises(TypeError, match="no option delay"):
        await app.schedules.put("a", Report(), every=5, delay=1)
    with pytest.raises(PayloadError, match="tag"):
        await app.schedules.put("a", Report(7), every=5)
    with pytest.raises(TypeError, match="connection must be"):
        await app.schedules.put("a", Report(), every=5, connection="postgresql://")
    assert await list_schedules(app) == []
