"""Deploying made-up next releases, and rolling them back, while workers are busy."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from itertools import count

import pytest

from queuety_async import ConfigurationError, DispatchError, Queuety
from queuety_async.postgres.release import this_release
from queuety_async.postgres.statements import Sql
from tests.releases import logs
from tests.support import eventually, sql

from .jobs import Busy, Echo

NEXT = this_release().version + 1
COMPATIBLE = "ALTER TABLE queuety.live ADD note text; CREATE INDEX history_by_name ON queuety.history (name);"
INCOMPATIBLE = "-- Breaking: a column is renamed.\nALTER TABLE queuety.paused RENAME paused_at TO since;"
CHANGED_FUNCTION = [
    ("postgres/sql/basics.sql", "AS $$ SELECT owner::oid::int $$", "AS $$ SELECT owner::oid::int + 0 $$")
]


@asynccontextmanager
async def steady_dispatches(app):
    """Yields the numbers of the jobs that have been dispatched so far."""
    numbers, stop = [], asyncio.Event()

    async def dispatch():
        for number in count():
            await app.dispatch(Busy(number))
            numbers.append(number)
            await asyncio.sleep(0.02)
            if stop.is_set():
                return

    async with asyncio.TaskGroup() as group:
        group.create_task(dispatch())
        yield numbers
        stop.set()


async def each_ran_once(journal, numbers):
    await journal.wait("end", len(numbers), timeout=60)
    assert sorted(entry["number"] for entry in journal("start") if "number" in entry) == numbers
    assert journal.most_at_once(has_lock=True) == 1


async def digests(db, schema):
    """Those that end the names of the schema's functions, and of its triggers' functions."""
    rows = await db.fetch(
        """SELECT right(proname, 8) AS digest, bool_or(oid IN (SELECT tgfoid FROM pg_trigger)) AS has_triggers
           FROM pg_proc WHERE pronamespace = $1::text::regnamespace GROUP BY 1""",
        schema,
    )
    return {row["digest"] for row in rows}, {row["digest"] for row in rows if row["has_triggers"]}


async def test_a_compatible_release_rolls_out_and_back(app, current, made_up, journal, db, schema):
    newer = made_up("99.0", migration=COMPATIBLE, edits=CHANGED_FUNCTION)
    (old,) = await current.workers(1)
    async with steady_dispatches(app) as numbers:
        (new,) = await newer.workers(1)
        assert await db.fetchval(f"SELECT max(version) FROM {schema}.migrations") == NEXT
        for worker in old, new:
            await journal.wait("end", len(journal("end", pid=worker.pid)) + 3, pid=worker.pid)
        new.terminate()
        assert await new.exited() == 0
        assert "Healthy" in await current.run("health")
        old.terminate()
        assert await old.exited() == 0
        (rolled_back,) = await current.workers(1)
        await journal.wait("end", 3, pid=rolled_back.pid)
    await each_ran_once(journal, numbers)
    assert not any("ERROR" in worker.log or "failed while" in worker.log for worker in (old, new, rolled_back))
    installed, with_triggers = await digests(db, schema)
    assert len(installed) == 2 and with_triggers == installed - {this_release().digest}


@pytest.mark.parametrize("change", [{"migration": COMPATIBLE}, {"edits": CHANGED_FUNCTION}], ids=["table", "function"])
async def test_an_older_release_installs_its_functions_and_leaves_the_triggers(made_up, change, db, dsn, schema):
    await made_up("99.0", **change).run("migrate")
    newer, _ = await digests(db, schema)
    with pytest.raises(ConfigurationError, match="lacks the functions of this release: run"):
        await Queuety(dsn, schema=schema, auto_migrate=False).__aenter__()
    async with Queuety(dsn, schema=schema) as app:
        ref = await Echo("older").dispatch()
        await app.worker().drain()
        assert await ref.result(30) == "older"
    assert await digests(db, schema) == (newer | {this_release().digest}, newer)


async def test_a_release_that_only_changes_a_function_takes_the_triggers_over(app, made_up, db, schema):
    await made_up("99.0", edits=CHANGED_FUNCTION).run("migrate")
    installed, with_triggers = await digests(db, schema)
    assert len(installed) == 2 and with_triggers == installed - {this_release().digest}


async def test_an_incompatible_release_stops_old_workers_and_waits_for_them(app, current, made_up, journal, db, schema):
    newer = made_up("99.0", migration=INCOMPATIBLE)
    old, supervisor = await current.workers(1) + await current.workers(1, "--processes", "1", "--queue", "other")
    await Echo("long", is_held=True).dispatch()
    await journal.wait("start", text="long")
    async with steady_dispatches(app) as numbers:
        new = newer.command("worker", "tests.postgres.jobs")
        await logs(new, f"(pid {old.pid} on ")
        await logs(old, f"is being upgraded to version {NEXT}")
        assert await supervisor.exited() == 78
        with pytest.raises(ConfigurationError, match="is being upgraded"):
            await app.worker().__aenter__()
    assert old.poll() is None and " started " not in new.log

    journal.release()
    assert await old.exited() == 78
    assert "upgrade queuety-async" in old.log and "Traceback" not in old.log
    await logs(new, " started ")
    await each_ran_once(journal, numbers)
    assert len(journal("start", text="long")) == 1
    installed, with_triggers = await digests(db, schema)
    assert installed == with_triggers and len(installed) == 1 and this_release().digest not in installed
    with pytest.raises(DispatchError, match="upgrade queuety-async and restart this process"):
        await Echo("too late").dispatch()
    rolled_back = current.command("worker", "tests.postgres.jobs")
    assert await rolled_back.exited() == 78 and f"is at version {NEXT}" in rolled_back.log


async def test_an_embedded_worker_stops_and_may_start_again_if_the_upgrade_is_called_off(app, made_up, journal, caplog):
    ref = await Echo("long", is_held=True).dispatch()
    async with app.worker() as worker:
        await journal.wait("start")
        upgrade = made_up("99.0", migration=INCOMPATIBLE).command("migrate")
        await eventually(lambda: "is stopping, since the schema" in caplog.text, 90)
        upgrade.kill()
        journal.release()
        with pytest.raises(ConfigurationError, match="is being upgraded"):
            await worker.drain()
        assert await ref.result(30) == "long"
        assert await sql(app, "SELECT FROM queuety.workers") == []

    await eventually(lambda: sql(app, "SELECT FROM queuety.compatibility WHERE pending_version IS NULL"))
    ref = await Echo("again").dispatch()
    await worker.drain()
    assert await ref.result(30) == "again"


async def test_a_worker_that_was_frozen_through_the_upgrade_stops_when_it_thaws(app, current, made_up, db, schema):
    (frozen,) = await current.workers(1)
    table_locks = "SELECT FROM pg_locks JOIN pg_class c ON c.oid = relation WHERE relnamespace = to_regnamespace($1)"

    async def is_frozen_between_statements():
        frozen.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
        if has_locks := await db.fetch(table_locks, schema):
            frozen.send_signal(signal.SIGCONT)
        return not has_locks

    await eventually(is_frozen_between_statements)
    upgrade = made_up("99.0", migration=INCOMPATIBLE).command("migrate")
    await logs(upgrade, f"(pid {frozen.pid} on ")
    await db.execute(f"UPDATE {schema}.workers SET seen_at = now() - interval '1 minute'")
    assert await upgrade.exited(60) == 0
    frozen.send_signal(signal.SIGCONT)
    assert await frozen.exited() == 78 and f"is at version {NEXT}" in frozen.log


async def test_the_printed_script_refuses_while_incompatible_workers_run(app, made_up, db):
    script = await made_up("99.0", migration=INCOMPATIBLE).run("migrate", "--sql", "--from", str(NEXT - 1))
    async with app.worker():
        with pytest.raises(Exception, match=r"Stop these first: worker 1 \(pid "):
            await db.execute(script)
    await db.execute(script)
    await db.execute(Sql(app.schema).migration())  # An earlier script changes nothing afterwards.
    assert await db.fetchval(f"SELECT array_agg(version) FROM {app.schema}.releases") == [NEXT]


async def test_a_migration_that_waits_for_a_lock_lets_dispatches_past(app, made_up, connection, db, schema):
    is_waiting = f"SELECT count(*) FROM pg_locks WHERE relation = '{schema}.live'::regclass AND NOT granted"
    async with connection.transaction():
        await Echo("in a long transaction").dispatch(connection=connection)
        upgrade = made_up("99.0", migration=COMPATIBLE).command("migrate")
        for _ in range(3):
            await eventually(lambda: db.fetchval(is_waiting), 90)
            async with asyncio.timeout(3):
                await Echo("meanwhile").dispatch()
        assert upgrade.poll() is None
    assert await upgrade.exited() == 0
    assert f"is at version {NEXT}" in upgrade.log
