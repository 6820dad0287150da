"""The jobs that call the mock APIs. An API's name is also the key of its limits, and the queue of its jobs."""

import os
from functools import cache

import aiohttp

from queuety_async import Job, current_job
from queuety_async.middleware import CircuitBreaker, HonoursRetryAfter, RateLimited

REQUESTS, TOKENS = 500, 200_000
# A minute lasts this many seconds. A call reaches the API a moment after it starts, so the limits' window is longer.
MINUTE = 6
WINDOW = MINUTE + 0.2


@cache
def session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=300)
    return aiohttp.ClientSession(os.environ["MOCK_APIS"], connector=connector, raise_for_status=True)


async def call(api: str, tokens: int = 0) -> None:
    async with session().post(f"/{api}", params={"tokens": tokens}):
        pass


def llm_limits(estimate: int) -> list[RateLimited]:
    return [RateLimited(REQUESTS, WINDOW, "llm"), RateLimited(TOKENS, WINDOW, "llm:tokens", cost=estimate)]


class Summarise(Job, name="summarise", queue="llm"):
    tokens: int
    estimate: int

    def middleware(self):
        return llm_limits(self.estimate)

    async def handle(self) -> None:
        await call("llm", self.tokens)
        current_job().settle("llm:tokens", self.tokens)


class Call(Job, name="call"):
    api: str

    async def handle(self) -> None:
        await call(self.api)


class Adaptive(Call, name="adaptive"):
    honours: bool

    def middleware(self):
        limit = RateLimited(400, 1, self.api, adaptive=True)
        return [HonoursRetryAfter(self.api), limit] if self.honours else [limit]


class Guarded(Call, name="guarded"):
    def middleware(self):
        return [CircuitBreaker(self.api)]
