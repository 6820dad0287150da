"""Schedules. Most tests set the clock that the database gives the workers, and let real workers read it."""

import asyncio
import signal
import sys
from contextlib import AsyncExitStack
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from queuety_async import ConfigurationError, Job, PayloadError, Queuety
from queuety_async.schedules import list_schedules, ticker
from queuety_async.schedules.definition import to_json
from tests.support import counts, eventually, note, sql

NEW_YORK = ZoneInfo("America/New_York")
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


class Report(Job):
    tag: str = ""

    async def handle(self):
        note("run", tag=self.tag)


ticking = Queuety()
ticking.schedule(Report("often"), every=0.2)


class Deployment:
    """Apps that come and go on one schema, under a clock that the test sets."""

    def __init__(self, app):
        self.app = app

    async def set_clock(self, moment):
        await sql(
            self.app,
            "CREATE OR REPLACE FUNCTION queuety.schedule_clock() RETURNS timestamptz LANGUAGE sql "
            f"AS $$ SELECT timestamptz '{moment.isoformat()}' $$",
        )

    def version(self, *declarations):
        app = Queuety(self.app.dsn, schema=self.app.schema)
        for tag, options in declarations:
            app.schedule(Report(tag), **options)
        return app

    async def at(self, moment, *apps):
        """Start a worker of each app at this time, stop them, and return the tags of the jobs they dispatched."""
        await self.set_clock(moment)
        async with AsyncExitStack() as stack:
            for app in apps:
                await stack.enter_async_context(app.worker(["idle"]))
        rows = await sql(self.app, "DELETE FROM queuety.live RETURNING payload::json ->> 'tag'")
        return sorted(tag for (tag,) in rows)


@pytest.fixture
def deployment(app):
    return Deployment(app)


@pytest.mark.parametrize(("day", "hours"), [("2030-03-10", 23), ("2030-11-03", 25)])
async def test_over_a_clock_change_daily_jobs_run_once_a_day_and_hourly_ones_once_an_hour(deployment, day, hours):
    rules = {"01:30": "30 1 * * *", "02:30": "30 2 * * *", "hourly": "0 * * * *"}
    app = deployment.version(*((tag, {"cron": cron, "timezone": "America/New_York"}) for tag, cron in rules.items()))
    midnight = datetime.fromisoformat(day).replace(tzinfo=NEW_YORK).astimezone(UTC)
    runs = {tag: [] for tag in rules}
    # A new worker every 20 minutes through the night, and then every hour until the next night is over.
    for minutes in [*range(-10, 290, 20), *range(290, (hours + 3) * 60, 60)]:
        now = midnight + timedelta(minutes=minutes)
        for tag in await deployment.at(now, app):
            runs[tag].append(now)

    def local(tag):
        return [moment.astimezone(NEW_YORK).strftime("%d %H:%M") for moment in runs[tag]]

    if hours == 23:  # 02:30 does not exist, and is due at 03:00.
        assert (local("01:30"), local("02:30")) == (["10 01:30", "11 01:50"], ["10 03:10", "11 02:50"])
    else:
        assert (local("01:30"), local("02:30")) == (["03 01:30", "04 01:50"], ["03 02:30", "04 02:50"])
    assert [(moment - midnight) // HOUR for moment in runs["hourly"]] == list(range(hours + 3))


async def test_a_schedule_first_declared_in_the_repeated_hour_does_not_run_for_its_first_pass(deployment):
    app = deployment.version(("daily", {"cron": "30 1 * * *", "timezone": NEW_YORK}))
    now = datetime(2030, 11, 3, 1, 10, fold=1, tzinfo=NEW_YORK).astimezone(UTC)
    assert await deployment.at(now, app) == await deployment.at(now + HOUR, app) == []
    assert (await list_schedules(deployment.app))[0].next_run == datetime(2030, 11, 4, 1, 30, tzinfo=NEW_YORK)


async def test_three_workers_dispatch_each_tick_once_though_one_is_killed(app, workers, journal):
    first, *_ = await workers.start_many(3, module=f"{__name__}:ticking")
    await journal.wait("run", len(journal("run")) + 5)
    first.send_signal(signal.SIGKILL)
    await journal.wait("run", len(journal("run")) + 5)
    workers.stop()
    times = sorted(at.timestamp() for (at,) in await sql(app, "SELECT created_at FROM queuety.jobs"))
    # A slow machine may merge ticks, or store one late. But no span of time has more jobs than ticks.
    assert all(later - at > (n - 2) * 0.2 for k, at in enumerate(times) for n, later in enumerate(times[k:]))


async def test_running_workers_race_for_each_tick_and_one_wins(deployment):
    apps = [deployment.version(("", {"every": 0.01})) for _ in range(3)]
    await deployment.set_clock(NOON)
    async with AsyncExitStack() as stack:
        for app in apps:
            await stack.enter_async_context(app.worker(["idle"]))
        for tick in range(1, 21):
            await deployment.set_clock(now := NOON + timedelta(seconds=tick))
            await eventually(lambda now=now: sql(app, "SELECT 1 FROM queuety.schedules WHERE last_run = $1", now))
    assert await counts(deployment.app) == {"pending": 20}


async def test_after_downtime_one_run_catches_up_and_drain_runs_it(deployment, journal):
    app = deployment.version(("hourly", {"cron": "@hourly"}), ("often", {"every": timedelta(minutes=5)}))
    assert await deployment.at(NOON, app) == []
    await deployment.set_clock(later := NOON + 40 * DAY + HOUR / 60)
    await app.worker().drain()
    assert sorted(entry["tag"] for entry in journal("run")) == ["hourly", "often"]
    listed = await list_schedules(deployment.app)
    assert [(info.rule, info.last_run, info.next_run - NOON - 40 * DAY, info.active) for info in listed] == [
        ("every 300 s", later, HOUR / 12, True),
        ("0 * * * * UTC", later, HOUR, True),
    ]
    assert (await deployment.app.job(listed[0].last_job).info()).payload == {"tag": "often"}


async def test_a_worker_that_read_the_clock_long_ago_does_not_catch_up_twice(deployment):
    app = deployment.version(("", {"every": 60}))
    await deployment.at(NOON, app)
    await deployment.set_clock(NOON + DAY)
    (definition,) = app.schedules._declarations.by_key.values()
    await deployment.app.db.fetch("tick", NOON + HOUR, to_json([definition.tick_after(NOON + HOUR)]))
    assert await counts(deployment.app) == {}
    assert await deployment.at(NOON + DAY, app) == [""]


async def test_in_a_rolling_deploy_old_and_new_rules_share_a_tick_and_then_the_old_one_stops(deployment):
    old, new = (deployment.version(("report", {"cron": cron})) for cron in ("0 13,14 * * *", "0 3,13,15 * * *"))
    assert await deployment.at(NOON - DAY, old) == []
    assert await deployment.at(NOON, new) == []  # It does not catch up on 03:00, which was never scheduled.
    assert await deployment.at(NOON + HOUR, old, new) == ["report"]
    assert await deployment.at(NOON + 2 * HOUR, new) == []
    assert await deployment.at(NOON + 3 * HOUR, new) == ["report"]
    await sql(deployment.app, "UPDATE queuety.schedule_rules SET seen_at = '2020-01-01' WHERE rule LIKE '%14%'")
    assert [info.rule for info in await list_schedules(deployment.app)] == ["0 3,13,15 * * * UTC"]


async def test_a_named_schedule_keeps_its_place_when_its_job_changes(deployment):
    old, new = (deployment.version((tag, {"every": HOUR, "name": "report"})) for tag in ("old", "new"))
    await deployment.at(NOON, old)
    assert await deployment.at(NOON + HOUR, new, old) == ["new"]


async def test_apps_on_one_schema_tick_only_their_own_schedules(deployment):
    shop, blog = (deployment.version((tag, {"every": HOUR})) for tag in ("shop", "blog"))
    await deployment.at(NOON, shop, blog)
    assert await deployment.at(NOON + HOUR, shop, blog) == ["blog", "shop"]
    assert await deployment.at(NOON + 2 * HOUR, shop) == ["shop"]
    assert await deployment.at(NOON + 2 * HOUR, blog) == ["blog"]


async def test_one_job_may_have_several_rules_and_queues(deployment):
    app = deployment.version(
        ("a", {"every": 2 * HOUR}), ("a", {"every": 3 * HOUR}), ("a", {"every": DAY, "queue": "x"})
    )
    runs = [len(await deployment.at(NOON + n * HOUR, app)) for n in range(13)]
    assert runs == [0, 0, 1, 1, 1, 0, 1, 0, 1, 1, 1, 0, 2]


async def test_a_removed_schedule_stops_is_forgotten_and_starts_afresh_if_added_again(deployment, monkeypatch):
    before, after = deployment.version(("report", {"every": HOUR})), deployment.version()
    await deployment.at(NOON, before)
    await sql(deployment.app, "UPDATE queuety.schedule_rules SET seen_at = now() - interval '8 days'")
    assert await deployment.at(NOON + 8 * DAY, after) == []
    assert [info.active for info in await list_schedules(deployment.app)] == [False]
    monkeypatch.setattr(ticker, "FORGET_EVERY", 0.01)
    async with after.worker():
        await eventually(lambda: sql(after, "SELECT 1 WHERE NOT EXISTS (SELECT FROM queuety.schedules)"))
    assert await deployment.at(NOON + 9 * DAY, before) == []


async def test_options_reach_the_job_and_unique_leaves_out_a_tick_while_the_last_run_is_unfinished(deployment):
    app = deployment.version(("", {"every": HOUR, "unique": True, "queue": "slow", "priority": 2, "max_attempts": 9}))
    for n in range(4):
        await deployment.set_clock(NOON + n * HOUR)
        await app.worker(["idle"]).drain()
    rows = await sql(deployment.app, "SELECT queue, priority, max_attempts FROM queuety.jobs")
    assert list(map(tuple, rows)) == [("slow", 2, 9)]


async def test_a_schedule_added_to_a_running_worker_ticks_and_outlasts_database_errors(app, journal, caplog):
    await sql(app, "ALTER TABLE queuety.live ADD CONSTRAINT closed CHECK (false)")
    async with app.worker():
        app.schedule(Report(), every=0.05)
        await eventually(lambda: "cannot dispatch its job, and will keep trying" in caplog.text)
        assert [info.last_run for info in await list_schedules(app)] == [None]
        await sql(app, "ALTER TABLE queuety.live DROP CONSTRAINT closed")
        assert await journal.wait("run", 2)


class Dated(Report):
    day: date | None = None
    moment: datetime | None = None


@pytest.mark.parametrize(
    "job_at",
    [
        lambda now: Dated(day=now.date()),
        lambda now: Dated(moment=now.astimezone(NEW_YORK)),
        lambda now: Report(str(now)),
    ],
    ids=["date", "datetime", "text"],
)
async def test_a_field_that_is_the_date_of_start_up_makes_no_second_schedule(deployment, job_at):
    apps = deployment.version(), deployment.version()
    for n, app in enumerate(apps):
        app.schedule(job_at(NOON + n * (180 * DAY + HOUR / 7)), every=HOUR)
    await deployment.at(NOON, *apps)
    assert len(await deployment.at(NOON + HOUR, *apps)) == 1


async def test_schedules_that_differ_only_in_a_date_or_a_tenant_all_run(deployment):
    app = deployment.version(("a", {"every": HOUR, "tenant": "x"}), ("a", {"every": HOUR, "tenant": "y"}))
    for day in 1, 2:
        app.schedule(Dated("b", date(2020, 1, day)), every=HOUR)
    await deployment.at(NOON, app)
    assert await deployment.at(NOON + HOUR, app) == ["a", "a", "b", "b"]


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_schedule_declared_in_an_open_app_with_no_worker_ticks(app, in_thread):
    if in_thread:
        await asyncio.to_thread(app.schedule, Report(), every=0.05)
    else:
        app.schedule(Report(), every=0.05)
    assert await eventually(lambda: sql(app, "SELECT 1 FROM queuety.live OFFSET 1"))


async def test_a_transaction_that_holds_one_unique_key_delays_only_that_schedule(app, connection, journal):
    transaction = connection.transaction()
    await transaction.start()
    await Report("the user's").dispatch(unique="held", connection=connection)
    async with app.worker():
        for tag in "held", "free":
            app.schedule(Report(tag), every=0.05, unique=tag, name=tag)
        await journal.wait("run", 10, timeout=8, tag="free")
        assert journal("run", tag="held") == []
        assert (await app.schedules.get("held")).error == "an open transaction holds its job's key"
        await transaction.rollback()
        await journal.wait("run", tag="held")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 3 * * funday"}, "bad day-of-week"),
        ({"cron": "0 3 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 3 * *"}, "five fields"),
        ({"cron": "0 0 3 * * *"}, "for seconds, use every="),
        ({"cron": 3}, "cron must be a string"),
        ({"cron": "@daily", "timezone": "Europe/Helsingfors"}, "timezone 'Europe/Helsingfors' is not known"),
        ({"cron": "@daily", "timezone": "Europe"}, "timezone 'Europe' is not known"),
        ({"cron": "@daily", "timezone": 2}, "timezone must be a string"),
        ({"cron": "@daily", "every": 5}, "not both"),
        ({}, "needs one of"),
        ({"every": 5, "timezone": "UTC"}, "no meaning with every="),
        ({"every": 0}, "every must be more than 0"),
        ({"every": 1e-9}, "every must be at least"),
        ({"every": "5m"}, "every must be a number"),
        ({"every": 5, "name": "a\nb"}, "name must not contain control"),
        ({"every": 5, "expires": NOON}, "expires must be a duration"),
        ({"every": 5, "delay": 1}, "no option delay"),
    ],
)
def test_a_bad_schedule_is_refused_when_declared(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Queuety().schedule(Report(), **options)


def test_a_bad_job_or_a_repeated_schedule_is_refused_when_declared():
    app = Queuety()
    with pytest.raises(TypeError, match="instance of a Job"):
        app.schedule(Report, every=5)
    with pytest.raises(PayloadError, match="tag"):
        app.schedule(Report(7), every=5)
    app.schedule(Report(), every=5)
    app.schedule(Report(), every=5, name="report")
    for options in ({"every": 5}, {"every": 6, "name": "report"}):
        with pytest.raises(ValueError, match="already declared"):
            app.schedule(Report(), **options)


def test_only_cron_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cronsim", None)
    Queuety().schedule(Report(), every=5)
    with pytest.raises(ConfigurationError, match="the cron extra"):
        Queuety().schedule(Report(), cron="@daily")
