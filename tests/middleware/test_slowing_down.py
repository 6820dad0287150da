"""`HonoursRetryAfter` and adaptive limits, with the errors of real HTTP clients."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from itertools import pairwise

import aiohttp
import httpx
import pytest
import requests

from queuety_async import Job, SlowDown, acquire
from queuety_async.middleware import HonoursRetryAfter, RateLimited
from tests.admin.test_overrides import shown
from tests.limits.test_acquire import passes
from tests.support import has_counts, reaches

from .api import serving


async def with_httpx(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        (await client.get(url)).raise_for_status()


async def with_aiohttp(url):
    async with aiohttp.request("GET", url, raise_for_status=True):
        pass


async def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        (await asyncio.to_thread(session.get, url)).raise_for_status()


async def with_an_sdk_in_a_task_group(url):
    async def call():
        try:
            await with_httpx(url)
        except httpx.HTTPError as error:
            raise RuntimeError("the SDK's own error") from error

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(call())


CLIENTS = {each.__name__: each for each in (with_httpx, with_aiohttp, with_requests, with_an_sdk_in_a_task_group)}


class Call(Job, max_attempts=1):
    url: str
    client: str = "with_aiohttp"

    def middleware(self):
        return [HonoursRetryAfter("api", max_wait=600)]

    async def handle(self) -> None:
        await CLIENTS[self.client](self.url)


class AdaptiveCall(Call):
    def middleware(self):
        return [RateLimited(100, 1, "api", adaptive=True)]


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_refused_job_waits_as_it_was_asked_and_spends_no_attempt(app, client):
    async with serving((429, "0.3"), (503, "0.2")) as api, app.worker():
        await reaches(await Call(api.url, client).dispatch(), "completed")
    first, second = (b - a for a, b in pairwise(api.calls))
    assert first >= 0.3 and second >= 0.2


async def test_other_errors_are_failed_attempts(app):
    async with serving((503, None), (500, "5")) as api, app.worker():
        await app.dispatch_many([Call(api.url)] * 2)
        await has_counts(app, buried=2)
    assert await passes(HonoursRetryAfter("api"))


@pytest.mark.parametrize(
    ("retry_after", "seconds"),
    [("300", 300), (timedelta(seconds=300), 300), ("9" * 400, 600), ("1e12", 600), (timedelta(days=9999), 600)],
    ids=["seconds", "date", "endless", "huge", "far date"],
)
async def test_everyone_is_held_for_the_time_that_is_asked_up_to_max_wait(app, admin, retry_after, seconds):
    if isinstance(retry_after, timedelta):
        retry_after = format_datetime(datetime.now(UTC) + retry_after, usegmt=True)
    async with serving((429, retry_after)) as api, app.worker():
        await reaches(await Call(api.url).dispatch(), "waiting")
        await reaches(await Call(api.url).dispatch(), "waiting")
        assert not await passes(HonoursRetryAfter("api"))
    assert len(api.calls) == 1
    assert seconds - 60 < (await shown(admin, "Honours", state="paused")).opens_in <= seconds


async def test_with_no_time_that_makes_sense_the_pause_grows(app):
    async with serving((429, "soon"), (429, "nan"), (429, "-5")) as api, app.worker():
        await reaches(await Call(api.url).dispatch(), "completed")
    assert all(b - a >= pause for (a, b), pause in zip(pairwise(api.calls), [0.5, 1, 2], strict=True))


async def test_an_adaptive_limit_spreads_its_starts_and_a_refusal_spends_no_attempt(app, admin):
    async with serving(*[(200, None)] * 30, (429, None)) as api, app.worker():
        await app.dispatch_many([AdaptiveCall(api.url)] * 32)
        await has_counts(app, completed=32)
    assert api.calls[-1] - api.calls[0] > 0.2
    assert (await shown(admin, "RateLimited")).rate < 100


async def test_a_burst_of_refusals_cuts_the_rate_once_and_successes_raise_it(app, admin):
    limit, everyone_is_in = RateLimited(80, 1, "api", adaptive=True), asyncio.Barrier(8)

    async def refused(turn):
        with suppress(SlowDown):
            async with acquire(limit):
                await everyone_is_in.wait()
                await asyncio.sleep(turn * 0.02)
                raise SlowDown

    await asyncio.gather(*map(refused, range(8)))
    assert await passes(limit, timeout=30)
    cut = (await shown(admin, "RateLimited")).rate
    assert 80 / 16 <= cut < 80
    assert all([await passes(limit, timeout=30) for _ in range(3)])
    assert (await shown(admin, "RateLimited")).rate > cut


async def test_an_adaptive_limit_follows_a_max_that_a_deploy_has_raised(app, admin):
    assert await passes(RateLimited(10, 1, "api", adaptive=True))
    assert await passes(RateLimited(50, 1, "api", adaptive=True), timeout=30)
    await shown(admin, "RateLimited", rate=50)
