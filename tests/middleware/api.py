"""An API on loopback that answers from a script, and notes when it was called."""

import asyncio
from contextlib import asynccontextmanager
from time import monotonic

from aiohttp import web


class Api:
    def __init__(self, script):
        self.script = list(script)
        """The status and the Retry-After of each of the next answers. After those it answers 200."""
        self.calls = []
        self.bodies = []
        self.may_finish = asyncio.Event()
        self.url = ""

    async def answer(self, request):
        self.calls.append(monotonic())
        status, retry_after = self.script.pop(0) if self.script else (200, None)
        self.bodies.append(await request.read())
        headers = {} if retry_after is None else {"Retry-After": retry_after}
        return web.Response(status=status, headers=headers, text=f"it says {status}")

    async def stream(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first")
        await self.may_finish.wait()
        return response


@asynccontextmanager
async def serving(*script):
    api, site = Api(script), web.Application()
    site.add_routes([web.route("*", "/", api.answer), web.get("/stream", api.stream)])
    runner = web.AppRunner(site, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        api.url = f"http://127.0.0.1:{runner.addresses[0][1]}/"
        yield api
    finally:
        await runner.cleanup()
