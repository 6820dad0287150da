import asyncio

import httpx
import pytest

from queuety_async import ConfigurationError, Job, LimitTimeout
from queuety_async.httpx import PERMIT, GuardedTransport
from queuety_async.middleware import CircuitBreaker, ConcurrencyLimited, HonoursRetryAfter, RateLimited
from tests.limits.test_acquire import nothing_is_held, passes, tokens

from .api import serving

ONE, HONOURS = ConcurrencyLimited(1, "api"), HonoursRetryAfter("api")


def client_with(*guards, **options):
    plain = httpx.AsyncHTTPTransport(verify=False, limits=httpx.Limits(max_connections=1))
    return httpx.AsyncClient(transport=GuardedTransport(*guards, **{"transport": plain} | options))


class Fetch(Job, max_attempts=1):
    url: str

    async def handle(self) -> int:
        async with client_with(HONOURS, resends=0) as client:
            return (await client.get(self.url)).status_code


async def test_every_request_passes_the_guards(app):
    async with serving() as api, client_with(RateLimited(3, 3600, "api"), timeout=0) as client:
        assert [(await client.get(api.url)).text for _ in range(3)] == ["it says 200"] * 3
        with pytest.raises(LimitTimeout):
            await client.get(api.url)
    assert len(api.calls) == 3


async def test_a_refused_request_waits_and_is_sent_again(app):
    async with serving((429, "0.3"), (503, "0.1")) as api, client_with(HONOURS, ONE) as client:
        assert (await client.post(api.url, content=b"body")).status_code == 200
    assert api.bodies == [b"body"] * 3 and api.calls[1] - api.calls[0] >= 0.3
    await nothing_is_held(app)


@pytest.mark.parametrize(("options", "is_stream"), [({"timeout": 0.2}, False), ({"resends": 0}, False), ({}, True)])
async def test_a_refusal_that_cannot_be_waited_out_reaches_the_client_and_holds_others(app, options, is_stream):
    async def body():
        yield b"once"

    async with serving((429, "600")) as api, client_with(HONOURS, **options) as client:
        response = await client.post(api.url, content=body() if is_stream else b"")
    assert (response.status_code, response.text, len(api.calls)) == (429, "it says 429", 1)
    assert response.elapsed.total_seconds() < 60
    assert not await passes(HONOURS)


async def test_in_a_job_too_the_client_gets_the_response_and_no_deferral(app):
    async with serving((429, "600")) as api, app.worker():
        assert await (await Fetch(api.url).dispatch()).result(timeout=30) == 429


async def test_a_breaker_counts_server_errors_and_not_the_clients(app):
    breaker = CircuitBreaker("api", min_calls=2, failure_rate=0.3, window=3600)
    async with serving(*[(404, None)] * 3, (500, None), (502, None)) as api, client_with(breaker, timeout=0) as client:
        assert [(await client.get(api.url)).status_code for _ in range(5)] == [404, 404, 404, 500, 502]
        with pytest.raises(LimitTimeout):
            await client.get(api.url)


async def test_a_slot_is_held_until_a_streamed_response_is_closed(app):
    async with serving() as api, client_with(ONE) as client:
        async with client.stream("GET", f"{api.url}stream"):
            assert not await asyncio.create_task(passes(ONE))
        assert await passes(ONE)


async def test_requests_that_fail_or_are_cancelled_leak_nothing(app):
    async with serving() as api, client_with(ONE) as client:
        with pytest.raises(httpx.ReadTimeout):
            await client.get(f"{api.url}stream", timeout=httpx.Timeout(30, read=0.1))
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await client.get(f"{api.url}stream")
        with pytest.raises(httpx.UnsupportedProtocol):
            await client.get("nowhere")
        await nothing_is_held(app)


async def test_guards_may_depend_on_the_request_and_its_cost_be_settled(app):
    def guards(request):
        return [tokens(len(request.content))] if request.method == "POST" else []

    mock = httpx.MockTransport(lambda _: httpx.Response(200, json={"used": 10}))
    async with client_with(guards, transport=mock, timeout=0) as client:
        for _ in range(2):
            response = await client.post("http://api.test", content=b"x" * 90)
            response.extensions[PERMIT].settle("tokens", response.json()["used"])
        assert PERMIT not in (await client.get("http://api.test")).extensions
        with pytest.raises(LimitTimeout):
            await client.post("http://api.test", content=b"x" * 90)


def test_a_slip_shows_when_the_transport_is_built():
    with pytest.raises(ConfigurationError, match="needs a key"):
        GuardedTransport(RateLimited(1, 1))
    with pytest.raises(TypeError, match="takes limits"):
        GuardedTransport(RateLimited)
    with pytest.raises(TypeError, match="an async one"):
        GuardedTransport(ONE, transport=httpx.HTTPTransport(verify=False))
