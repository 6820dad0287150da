"""Running jobs for real, on a schema that is thrown away."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic
from typing import Unpack
from unittest.mock import patch

import asyncpg

from ..app import Queuety
from ..core.checks import Duration, seconds_of
from ..core.context import open_apps
from ..core.errors import ConfigurationError
from ..core.job import registry
from ..worker import WorkerOptions

PAUSE = 0.005


@asynccontextmanager
async def fresh_schema(app: Queuety, dsn: str) -> AsyncIterator[Queuety]:
    """Open `app` on a new schema at `dsn`, whatever it was built with, and drop the schema afterwards.

    Raises `ConfigurationError` if the app is already open, since it would stay on its own database.
    """
    if app in open_apps:
        raise ConfigurationError("the app is already open on its own database: let the test's fixture open it first")
    schema = f"queuety_test_{uuid.uuid4().hex[:12]}"
    with patch.multiple(app, dsn=dsn, direct_dsn=dsn, schema=schema, auto_migrate=True, password=None, ssl=None):
        await asyncio.to_thread(app.close_sync)
        async with app:
            try:
                yield app
            finally:
                await asyncio.to_thread(app.close_sync)
                await app.db.fetch("drop_schema")


async def drain(
    app: Queuety, *, timeout: Duration = 30, time_out_signals: bool = False, **options: Unpack[WorkerOptions]
) -> None:
    """Run jobs, and those that they dispatch, until all have finished. The options are those of `app.worker`.

    Whenever nothing runs, time jumps to the next delay, backoff, sleep, rate window or pause that ends. A job that
    waits in `acquire` does not count as running. Jumping rewrites the schema's stored times, so it is for tests only.
    Jobs that wait for signals are left waiting, unless `time_out_signals` has time jump to their timeouts too.
    Raises `TimeoutError` after `timeout` seconds.
    """
    seconds = seconds_of("timeout", timeout)
    options.setdefault("shutdown_grace", 0)
    async with app.worker(**options) as worker:
        deadline = monotonic() + seconds
        while rows := await app.db.fetch("unfinished_jobs", *_scope(app, worker.queues, time_out_signals)):
            ((jobs, idle_for),) = rows
            if monotonic() > deadline:
                raise TimeoutError(f"after {seconds:g} s, jobs are still unfinished: {', '.join(jobs)}")
            if idle_for > PAUSE:
                await app.db.run(partial(_pass_time, app, worker.queues, time_out_signals))
            await asyncio.sleep(PAUSE)


def _scope(app: Queuety, queues: list[str] | None, time_out_signals: bool) -> tuple[object, ...]:
    waiting = app.callers.waiting_jobs
    return list(registry), queues, list(waiting), list(waiting.values()), time_out_signals


async def _pass_time(
    app: Queuety, queues: list[str] | None, time_out_signals: bool, connection: asyncpg.Connection
) -> None:
    sql = app.db.sql
    async with connection.transaction():
        await connection.execute(sql["lock_all_gates"])
        # Looked at again, now that no gate can wake a job.
        for _, idle_for in await connection.fetch(sql["unfinished_jobs"], *_scope(app, queues, time_out_signals)):
            await connection.execute(sql["pass_time"], max(idle_for, 0))
