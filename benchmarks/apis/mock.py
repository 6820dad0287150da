"""The mock APIs, served on loopback by a process of their own. Each logs every call as it arrives."""

import asyncio
import math
import random
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

import uvloop
from aiohttp import web


@dataclass
class Api:
    """It allows `calls` and `tokens` in each window, and fails a share of those that it allows."""

    calls: float = math.inf
    tokens: float = math.inf
    window: float = 1
    is_fixed: bool = False
    retry_after: bool = False
    failure_rate: float = 0
    latency: float = 0.02
    log: list[tuple[float, int, int]] = field(default_factory=list)
    _accepted: deque[tuple[float, int]] = field(default_factory=deque)
    _dice: random.Random = field(default_factory=lambda: random.Random(1))

    def judge(self, tokens: int) -> web.Response:
        now, accepted = monotonic(), self._accepted
        while accepted and accepted[0][0] <= now:
            accepted.popleft()
        if len(accepted) >= self.calls or sum(used for _, used in accepted) + tokens > self.tokens:
            headers = {"Retry-After": str(math.ceil(accepted[0][0] - now))} if self.retry_after else {}
            response = web.Response(status=429, headers=headers)
        else:
            accepted.append(((now - now % self.window if self.is_fixed else now) + self.window, tokens))
            response = web.Response(status=500 if self._dice.random() < self.failure_rate else 200)
        self.log.append((now, response.status, tokens))
        return response


async def serve() -> None:
    apis: dict[str, Api] = {}

    async def call(request: web.Request) -> web.Response:
        api = apis[request.match_info["name"]]
        response = api.judge(int(request.query.get("tokens", 0)))
        await asyncio.sleep(api.latency)
        return response

    async def configure(request: web.Request) -> web.Response:
        vars(apis.setdefault(request.match_info["name"], Api())).update(await request.json())
        return web.Response()

    async def read_log(request: web.Request) -> web.Response:
        return web.json_response(apis[request.match_info["name"]].log)

    site = web.Application()
    site.add_routes([web.post("/{name}", call), web.put("/{name}", configure), web.get("/{name}", read_log)])
    runner = web.AppRunner(site, access_log=None, keepalive_timeout=600)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


@asynccontextmanager
async def mock_apis() -> AsyncIterator[str]:
    """Yield the server's URL."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[2]
    )
    try:
        yield (await process.stdout.readline()).decode().strip()
    finally:
        process.kill()
        await process.wait()


if __name__ == "__main__":
    uvloop.run(serve())
