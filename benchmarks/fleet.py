"""Real `queuety-async worker` processes for a benchmark, and what they cost."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from queuety_async import Queuety

from .harness import fresh_database


async def value(app: Queuety, query: str, *args: object) -> object:
    return await app.db.run(lambda connection: connection.fetchval(app.db.sql.expand(query), *args), 600)


async def until(app: Queuety, query: str, pause: float = 0.01) -> None:
    async with asyncio.timeout(600):
        while not await value(app, query):
            await asyncio.sleep(pause)


@asynccontextmanager
async def fresh_app(server_dsn: str) -> AsyncIterator[Queuety]:
    async with fresh_database(server_dsn) as dsn, Queuety(dsn) as app:
        yield app


@asynccontextmanager
async def workers(
    app: Queuety, module: str, *options: str, count: int = 1, dsn: str | None = None
) -> AsyncIterator[list[psutil.Process]]:
    """Yield once they have all joined. Their logs are written, to nowhere."""
    command = [sys.executable, "-m", "queuety_async", "worker", module, *options]
    environment = os.environ | {"QUEUETY_DSN": dsn or app.dsn}
    processes = [
        await asyncio.create_subprocess_exec(
            *command, cwd=Path(__file__).parents[1], env=environment, stderr=asyncio.subprocess.DEVNULL
        )
        for _ in range(count)
    ]
    try:
        await until(app, f"SELECT count(*) = {count} FROM queuety.workers")
        yield [psutil.Process(process.pid) for process in processes]
    finally:
        for process in processes:
            process.kill()
            await process.wait()


def megabytes(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


async def cpu_share(processes: list[psutil.Process], seconds: float) -> float:
    """The part of one core that the processes use between them, over the next `seconds`."""

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    await asyncio.sleep(seconds)
    return (used() - before) / seconds


async def database_share(app: Queuety, seconds: float) -> float:
    """The same for the backends of the app's database."""
    clients = """SELECT array_agg(pid) FROM pg_stat_activity
                 WHERE datname = current_database() AND backend_type = 'client backend'"""
    return await cpu_share([psutil.Process(pid) for pid in await value(app, clients)], seconds)
