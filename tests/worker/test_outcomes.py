"""No row that is refused, slow or locked, and no hook of a user's, keeps other outcomes from being written."""

import asyncio
import io
import logging
import time

import pytest

from queuety_async import Gate, Job, NoResult, current_job
from queuety_async.worker import runtime
from tests.support import counts, eventually, has_counts, reaches, sql

from .jobs import Held, Quick


async def on_recording(app, condition, action):
    """Have PostgreSQL do this as it records the outcome of any job that meets the condition."""
    await sql(
        app, f"CREATE FUNCTION queuety.snag() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {action}; RETURN NEW; END$$"
    )
    trigger = f"BEFORE INSERT ON queuety.history FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION queuety.snag()"
    await sql(app, f"CREATE TRIGGER snag {trigger}")


async def mend(app):
    await sql(
        app, "CREATE OR REPLACE FUNCTION queuety.snag() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'"
    )


async def seconds_for_jobs_in_turn(count):
    began = time.monotonic()
    for n in range(count):
        assert await (await Quick(n).dispatch()).result(20) == n
    return time.monotonic() - began


async def test_a_result_that_postgres_refuses_is_dropped_and_the_others_are_kept(app):
    await sql(app, "ALTER TABLE queuety.history ADD CHECK (result <> '13')")
    refs = await app.dispatch_many([Quick(n) for n in range(100)])
    await app.worker().drain()
    with pytest.raises(NoResult, match="could not be stored"):
        await refs.pop(13).result()
    assert [await ref.result() for ref in refs] == [n for n in range(100) if n != 13]
    assert await sql(app, "SELECT FROM queuety.jobs WHERE claims > 1") == []


@pytest.mark.parametrize("refused", [1, 40])
async def test_outcomes_that_stay_refused_are_set_aside_until_they_can_be_written(app, refused):
    await on_recording(app, f"NEW.id <= {refused}", "PERFORM pg_sleep(0.01); RAISE object_in_use")
    await app.dispatch_many([Quick(n) for n in range(100)])
    async with app.worker(shutdown_grace=0):
        await has_counts(app, completed=100 - refused, processing=refused, timeout=10)
        assert await seconds_for_jobs_in_turn(20) < 5
        await mend(app)
        await has_counts(app, completed=120)
    assert await sql(app, "SELECT FROM queuety.jobs WHERE claims > 1 OR result IS NULL") == []


async def test_a_worker_that_can_record_nothing_stops_taking_work(app, caplog):
    await on_recording(app, "true", "RAISE object_in_use")
    await app.dispatch_many([Quick()] * 200)
    async with app.worker(concurrency=5):
        await eventually(lambda: "cannot be written" in caplog.text)
        assert (await counts(app))["processing"] <= 20
        await mend(app)
        await has_counts(app, completed=200)


async def test_a_batch_that_times_out_is_split(app, monkeypatch):
    monkeypatch.setattr(runtime, "BULK_TIMEOUT", 1)
    await on_recording(app, "true", "PERFORM pg_sleep(0.05)")
    await app.dispatch_many([Quick()] * 30)
    await app.worker().drain()
    assert await counts(app) == {"completed": 30}
    assert await sql(app, "SELECT FROM queuety.jobs WHERE claims > 1") == []


@pytest.mark.parametrize("locked", [1, 40])
async def test_rows_that_a_transaction_keeps_locked_hold_up_no_others(app, release, connection, locked):
    await app.dispatch_many([Held()] * 50)
    async with app.worker():
        await has_counts(app, processing=50)
        async with connection.transaction():
            await connection.execute(f"SELECT FROM {app.schema}.live WHERE id <= $1 FOR UPDATE", locked)
            release.set()
            await has_counts(app, completed=50 - locked, processing=locked, timeout=10)
            assert await seconds_for_jobs_in_turn(20) < 5
        await has_counts(app, completed=70)


async def test_a_refused_outcome_does_not_restart_a_handler_that_asks_for_a_slot(app):
    class Caller(Job):
        async def handle(self):
            while not done.is_set():
                (await current_job().take(Gate("api", "k", limit=1))).release()

    done = asyncio.Event()
    await on_recording(app, "NEW.result = '13'", "RAISE check_violation")
    async with app.worker():
        await reaches(caller := await Caller().dispatch(), "processing")
        await reaches(await Quick(13).dispatch(), "completed")
        done.set()
        await reaches(caller, "completed")
    assert await sql(app, "SELECT FROM queuety.jobs WHERE claims > 1") == []


async def test_an_expired_job_that_cannot_be_ended_does_not_keep_a_worker_from_claiming(app):
    await on_recording(app, "NEW.status = 'skipped'", "RAISE object_in_use")
    await Quick().dispatch(queue="unserved", expires=0.001)
    ref = await Quick(1).dispatch()
    async with app.worker(queues=["default"]):
        assert await ref.result(10) == 1


async def test_one_maintenance_task_that_fails_stops_no_other(app, caplog):
    await sql(app, "ALTER TABLE queuety.job_counts ADD CHECK (NOT compacted)")
    await Quick().dispatch()
    app.retention = 0.01
    async with app.worker():
        await eventually(lambda: "failed while compacting" in caplog.text)
        await Quick().dispatch()
        await has_counts(app)


@pytest.fixture
def record_factory():
    original = logging.getLogRecordFactory()

    def install(change):
        logging.setLogRecordFactory(lambda *args, **options: change(original(*args, **options)))

    yield install
    logging.setLogRecordFactory(original)


async def test_a_record_factory_may_set_the_fields_that_the_worker_does(app, record_factory, caplog):
    caplog.set_level("INFO")
    record_factory(lambda record: setattr(record, "job_id", "none") or record)
    ref = await Quick().dispatch()
    await app.worker().drain()
    assert [record.job_id for record in caplog.records if hasattr(record, "outcome")] == [ref.id]


class Mourns(Job, max_attempts=1):
    async def handle(self):
        raise ValueError

    async def failed(self, error):
        raise KeyError


@pytest.mark.parametrize("hook", ["factory", "handler", "filter", "observer", "handler with stderr closed"])
async def test_a_hook_that_raises_loses_no_outcome(app, record_factory, caplog, monkeypatch, hook):
    def broken(*_):
        calls.append(1)
        raise RuntimeError("a broken hook")

    calls, handler, logger = [], logging.Handler(), logging.getLogger("queuety_async.jobs")
    caplog.set_level("INFO", "queuety_async")
    if hook == "factory":
        record_factory(lambda record: broken() if record.name.startswith("queuety") else record)
    elif hook == "filter":
        monkeypatch.setattr(logger, "filters", [broken])
    elif hook == "observer":
        app.observers.append(broken)
    else:
        handler.emit = broken
        monkeypatch.setattr(logger, "handlers", [handler])
    if "closed" in hook:
        monkeypatch.setattr("sys.stderr", closed := io.StringIO())
        closed.close()
    await app.dispatch_many([Quick(), Mourns(), Quick()])
    async with app.worker(shutdown_grace=0):
        await has_counts(app, completed=2, buried=1, timeout=10)
    assert len(calls) >= 3
