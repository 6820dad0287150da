"""The two examples, as real server processes on loopback."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from queuety_async import Queuety
from tests.client.test_results import LISTENERS
from tests.support import ROOT, eventually, reaches, sql

COMMANDS = {
    "uvicorn": "uvicorn examples.fastapi_app:api --port {port}",
    "uvicorn-2": "uvicorn examples.fastapi_app:api --port {port} --workers 2",
    "aiohttp": "examples.aiohttp_app",
}


class Server(subprocess.Popen):
    def __init__(self, kind, dsn, log_path):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)
        self.log = log_path.read_text
        with open(log_path, "w") as log:
            super().__init__(
                [sys.executable, "-m", *COMMANDS[kind].format(port=port).split()],
                env=os.environ | {"QUEUETY_DSN": dsn, "PORT": str(port)},
                cwd=ROOT,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    async def answers(self):
        assert self.poll() is None, self.log()
        with suppress(httpx.TransportError):
            return await self.http.get("/reports/1")

    async def exited(self):
        await eventually(lambda: self.poll() is not None)
        return self.returncode

    async def ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)
        return await self.exited()


@pytest.fixture
async def serve(tmp_path):
    servers = []

    def start(kind, dsn):
        servers.append(Server(kind, dsn, tmp_path / f"server-{len(servers)}.log"))
        return servers[-1]

    yield start
    for server in servers:
        await server.http.aclose()
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(server.log())


@pytest.mark.parametrize("kind", COMMANDS)
async def test_request_dispatch_result_and_ctrl_c(serve, empty_database, kind):
    server = serve(kind, empty_database)
    assert (await eventually(server.answers, 60)).status_code == 404
    quick = (await server.http.post("/reports?pages=2")).json()["id"]
    assert (await server.http.get(f"/reports/{quick}/result")).json() == {"report": "a report of 2 pages"}
    assert (await server.http.get(f"/reports/{quick}")).json() == {"status": "completed", "pages_done": 2}
    assert (await server.http.post("/reports?pages=0")).status_code == 422

    answers = [r.json() for r in await asyncio.gather(*(server.http.post("/reports?pages=1000") for _ in range(10)))]
    assert sorted(answer["created"] for answer in answers) == [False] * 9 + [True]

    async with Queuety(empty_database) as app:

        async def every_process_has_a_worker():
            return len(await sql(app, "SELECT DISTINCT pid FROM queuety.workers")) == 1 + kind.endswith("2")

        await eventually(every_process_has_a_worker, 60)
        endless = app.job(answers[0]["id"])
        await reaches(endless, "processing")
        assert await server.ctrl_c() == 0
        info = await endless.info()
        assert (info.status, info.attempts, info.errors) == ("pending", 0, [])
        assert await sql(app, "SELECT FROM queuety.workers") == []
    assert not [word for word in ("Traceback", "Warning", "ERROR", "Task was destroyed") if word in server.log()]


async def test_forcing_uvicorn_to_quit_spends_no_attempt(serve, empty_database):
    server = serve("uvicorn", empty_database)
    await eventually(server.answers, 60)
    id = (await server.http.post("/reports?pages=1000")).json()["id"]
    request = asyncio.create_task(server.http.get(f"/reports/{id}/result"))
    async with Queuety(empty_database) as app:
        await reaches(app.job(id), "processing")
        await eventually(lambda: sql(app, LISTENERS))
        server.send_signal(signal.SIGINT)
        await eventually(lambda: "force quit" in server.log())
        await server.ctrl_c()
        await asyncio.gather(request, return_exceptions=True)
        info = await app.job(id).info()
    assert (info.status, info.attempts, info.errors) == ("pending", 0, [])


@pytest.mark.parametrize("kind", ["uvicorn", "aiohttp"])
async def test_a_server_whose_worker_cannot_start_does_not_serve(serve, tmp_path, kind):
    server = serve(kind, f"postgresql://me:hunter2@/none?host={tmp_path}")
    assert await server.exited() != 0
    assert "cannot connect to PostgreSQL" in server.log()
    assert "hunter2" not in server.log()


@pytest.mark.parametrize("kind", ["uvicorn", "aiohttp"])
async def test_a_failing_worker_shows_in_the_servers_log_and_recovers(serve, empty_database, kind):
    server = serve(kind, empty_database)
    await eventually(server.answers, 60)
    async with Queuety(empty_database) as app:
        await sql(app, "ALTER TABLE queuety.live ADD CONSTRAINT broken CHECK (status <> 'processing')")
        id = (await server.http.post("/reports?pages=1")).json()["id"]
        await eventually(lambda: "failed while recording and claiming jobs" in server.log())
        await sql(app, "ALTER TABLE queuety.live DROP CONSTRAINT broken")
    assert (await server.http.get(f"/reports/{id}/result")).status_code == 200
    assert await server.ctrl_c() == 0
