"""The ways to serve the dashboard, all on loopback."""

import asyncio
import os
import re
import socket
import subprocess
from contextlib import asynccontextmanager

import httpx
import uvicorn
from aiohttp import web
from fastapi import FastAPI

from queuety_async.dashboard import Dashboard
from tests.support import EXECUTABLE

PREFIX = "/ops/job%20queue"


def host_app(app, authorize=lambda request: True):
    api = FastAPI()
    api.state.operator = "ada"
    api.mount("/ops/job queue", Dashboard(app, authorize=authorize))
    return api


def mounted(app, authorize=lambda request: True):
    """A client of the dashboard, mounted in FastAPI."""
    transport = httpx.ASGITransport(host_app(app, authorize))
    return httpx.AsyncClient(transport=transport, base_url=f"http://host{PREFIX}", follow_redirects=True)


@asynccontextmanager
async def standalone(app, *arguments, **env):
    command = [EXECUTABLE, "dashboard", "--port", "0", "--dsn", app.dsn, "--schema", app.schema, *arguments]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, env=os.environ | env)
    try:
        yield re.search(r"http://\S+", (await process.stdout.readline()).decode())[0]
    finally:
        process.terminate()
        await process.wait()


@asynccontextmanager
async def served(api):
    """Serves an ASGI app on the running loop, and yields its origin."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(api, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


@asynccontextmanager
async def reverse_proxy(origin, tls=None):
    """Yields an origin that forwards to `origin`. As nginx does by default, it replaces the Host header."""

    async def forward(request):
        headers = [(name, value) for name, value in request.headers.items() if name.lower() != "host"]
        url, body = origin + request.raw_path, await request.read()
        answer = await client.send(httpx.Request(request.method, url, headers=headers, content=body))
        return web.Response(status=answer.status_code, headers=answer.headers.multi_items(), body=answer.content)

    no_reuse = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(trust_env=False, timeout=None, limits=no_reuse) as client:
        runner = web.ServerRunner(web.Server(forward), shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
            yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()


@asynccontextmanager
async def behind_proxy(api, tls):
    """Yields the address of the dashboard that `api` mounts, behind a reverse proxy with TLS."""
    async with served(api) as origin, reverse_proxy(origin, tls) as front:
        yield front + PREFIX
