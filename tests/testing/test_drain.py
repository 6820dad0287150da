"""The drain that skips waiting, and the throwaway schema."""

from datetime import UTC, datetime, timedelta

import pytest

from queuety_async import ConfigurationError, Defer, Job, Queuety, current_job
from queuety_async.middleware import RateLimited, ThrottlesExceptions, WithoutOverlapping
from queuety_async.testing import drain, fresh_schema
from tests.support import counts, note, sql


class Step(Job, backoff=3600):
    tag: str = ""
    failures: int = 0
    then: str = ""

    async def handle(self):
        note("start", tag=self.tag)
        if current_job().attempt <= self.failures:
            raise ConnectionError("down")
        if self.then:
            await Step(self.then).dispatch(delay=timedelta(hours=2))


class Limited(Step, backoff=0):
    def middleware(self):
        return [WithoutOverlapping("k", wait=True), RateLimited(2, 3600), ThrottlesExceptions(1, decay_minutes=600)]


class Forever(Job):
    async def handle(self):
        raise Defer(60, "not yet")


async def test_delays_are_skipped_in_their_order(app, journal):
    await Step("d").dispatch(at=datetime.now(UTC) + timedelta(days=30))
    await Step("a", then="c").dispatch()
    await Step("b").dispatch(unique=True, debounce=3600)
    await drain(app)
    assert [entry["tag"] for entry in journal()] == ["a", "b", "c", "d"]


async def test_backoff_is_skipped_and_attempts_still_count(app, journal):
    refs = await app.dispatch_many([Step(failures=2), Step(failures=3)])
    await drain(app)
    assert [((info := await ref.info()).status, info.attempts) for ref in refs] == [("completed", 3), ("buried", 3)]


async def test_rate_windows_and_throttles_are_skipped(app, journal):
    await app.dispatch_many([Limited(failures=n % 2) for n in range(7)])
    await drain(app)
    assert (await counts(app), len(journal())) == ({"completed": 7}, 10)


async def test_jobs_that_this_worker_would_not_run_are_left(app, journal):
    await Step().dispatch(queue="other")
    unknown = await Step().dispatch(delay=60)
    await sql(app, "UPDATE queuety.live SET name = 'unknown' WHERE id = $1", unknown.id)
    await Step().dispatch(delay=600)
    await drain(app, queues=["default"])
    assert await counts(app) == {"pending": 2, "completed": 1}


async def test_a_job_that_never_ends_is_named(app):
    await Forever().dispatch()
    with pytest.raises(TimeoutError, match=r"Forever #1"):
        await drain(app, timeout=0.3)


async def test_a_fresh_schema_borrows_an_app_and_leaves_nothing(app, dsn, monkeypatch, tmp_path):
    production = f"postgresql:///production?host={tmp_path}"
    monkeypatch.setenv("QUEUETY_DIRECT_DSN", production)
    mine = Queuety(production, auto_migrate=False)
    async with fresh_schema(mine, dsn):
        schema = mine.schema
        await drain(mine)
        with pytest.raises(ConfigurationError, match="already open"):
            await fresh_schema(mine, dsn).__aenter__()
    assert (mine.dsn, mine.schema, mine.auto_migrate) == (production, "queuety", False)
    assert await sql(app, "SELECT FROM pg_namespace WHERE nspname = $1", schema) == []
