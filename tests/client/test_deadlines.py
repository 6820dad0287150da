"""`retry_for`, `expires`, and what a deferred job shows."""

from datetime import UTC, datetime, timedelta

import pytest

from queuety_async import Bury, Defer, Gate, Job, Wait, current_job
from queuety_async.middleware import RateLimited
from queuety_async.testing import drain
from tests.support import counts, eventually, has_counts, note, reaches, sql

HOUR = 3600


class Call(Job, backoff=HOUR):
    does: str = ""

    async def handle(self):
        note("start", does=self.does)
        if self.does == "fail":
            raise OSError("down")
        if self.does == "defer":
            raise Defer(HOUR, "the export is not ready")
        if self.does == "bury":
            raise Bury("bad data")
        if self.does == "wait":
            current_job().close(gate := Gate("Own", "api"), HOUR)
            raise Wait(gate)

    async def failed(self, error):
        note("failed")


class LimitedCall(Call):
    def middleware(self):
        return [RateLimited(1, HOUR)]


async def test_retry_for_takes_the_place_of_max_attempts_and_makes_a_last_try_as_it_ends(app, journal):
    ref = await Call("fail").dispatch(retry_for=timedelta(hours=5.5), delay=24 * HOUR)
    await drain(app)
    info = await ref.info()
    assert (info.status, info.attempts, len(journal("failed"))) == ("buried", 7, 1)
    assert "retry_for" in info.reason


@pytest.mark.parametrize(("max_attempts", "attempts"), [(2, 2), (10, 4)])
async def test_with_both_whichever_ends_first_buries_the_job(app, journal, max_attempts, attempts):
    ref = await Call("fail").dispatch(retry_for=2.5 * HOUR, max_attempts=max_attempts)
    await drain(app)
    assert ((info := await ref.info()).status, info.attempts) == ("buried", attempts)


async def test_retry_for_bounds_deferrals(app, journal):
    ref = await Call("defer").dispatch(retry_for=2.5 * HOUR)
    await drain(app)
    info = await ref.info()
    assert (info.status, info.deferrals, len(journal("start")), len(journal("failed"))) == ("buried", 3, 3, 1)
    assert info.reason == "its retry_for ended after 3 deferrals"


async def test_retry_for_bounds_a_handler_that_is_always_told_to_wait(app, journal):
    ref = await Call("wait").dispatch(retry_for=2.5 * HOUR)
    await drain(app, timeout=10)
    info = await ref.info()
    assert (info.status, info.deferrals, len(journal("failed"))) == ("buried", 3, 1)


async def test_a_job_that_only_waited_for_longer_than_its_retry_for_still_runs(app, journal):
    await app.dispatch_many([LimitedCall()] * 3, retry_for=60)
    await drain(app)
    assert await counts(app) == {"completed": 3}


async def test_a_retried_burial_has_its_whole_retry_for_again(app, admin, journal):
    ref = await Call("fail").dispatch(retry_for=1.5 * HOUR)
    await drain(app)
    await admin.retry([ref.id])
    await drain(app)
    assert len(journal("start")) == 6


async def test_a_deferred_job_shows_why_and_how_often(app, journal):
    ref = await Call("defer").dispatch()
    async with app.worker():
        for deferrals in 1, 2:
            await sql(app, app.db.sql["pass_time"], HOUR)
            await eventually(lambda n=deferrals: sql(app, "SELECT FROM queuety.jobs WHERE deferrals = $1", n))
            info = await ref.info()
            assert (info.status, info.reason) == ("pending", "the export is not ready")
            assert (info.deferrals, info.attempts, info.errors) == (deferrals, 0, [])


@pytest.mark.parametrize(
    "options", [{"expires": datetime(2020, 1, 1, tzinfo=UTC)}, {"expires": HOUR, "delay": 2 * HOUR}], ids=len
)
async def test_an_expired_job_is_skipped_and_says_so(app, journal, options):
    ref = await Call().dispatch(**options)
    await drain(app)
    assert ((info := await ref.info()).status, info.reason) == ("skipped", "it expired before it could start")
    assert not journal()


async def test_a_job_is_not_retried_after_it_expires(app, journal):
    await Call("fail").dispatch(expires=1.5 * HOUR, max_attempts=10)
    await drain(app)
    assert (await counts(app), len(journal("start"))) == ({"skipped": 1}, 2)


async def test_a_job_expires_promptly_in_a_line_and_leaves_no_line_behind(app, journal):
    async with app.worker():
        await reaches(await LimitedCall().dispatch(), "completed")
        await app.dispatch_many([LimitedCall()] * 5, expires=1)
        await has_counts(app, completed=1, skipped=5)
        await eventually(lambda: sql(app, "SELECT WHERE NOT EXISTS (SELECT FROM queuety.lines)"))


async def test_an_expired_job_uses_no_limit(app, journal):
    await app.dispatch_many([LimitedCall()] * 5, expires=datetime(2020, 1, 1, tzinfo=UTC))
    await LimitedCall().dispatch()
    async with app.worker():
        await has_counts(app, skipped=5, completed=1)


async def test_a_job_expires_promptly_behind_an_order_key_and_an_expired_first_job_lets_the_next_go(app, journal):
    async with app.worker():
        await Call().dispatch(in_order="stuck", delay=HOUR)
        await Call().dispatch(in_order="stuck", expires=0.2)
        await Call().dispatch(in_order="free", delay=HOUR, expires=0.2)
        await Call().dispatch(in_order="free")
        await has_counts(app, pending=1, skipped=2, completed=1)


async def test_drain_skips_to_the_expiry_of_jobs_in_a_line_or_behind_a_burial(app, journal):
    await Call("bury").dispatch(in_order="key")
    await Call().dispatch(in_order="key", expires=24 * HOUR)
    await app.dispatch_many([LimitedCall()] * 5, expires=1.5 * HOUR)
    await drain(app)
    assert await counts(app) == {"buried": 1, "completed": 2, "skipped": 4}
