"""A user's project, for the type checker."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import field
from datetime import timedelta
from typing import assert_type

import asyncpg
from fastapi import FastAPI

from queuety_async import Job, JobInfo, JobRef, Middleware, Next, Queuety, current_job
from queuety_async.middleware import RateLimited, Timeout, WithoutOverlapping
from queuety_async.testing import FakeQueue, drain


async def logged(job: Job, next: Next) -> None:
    await next(job)


app = Queuety(middleware=[logged])


class ImportProducts(Job, queue="imports", max_attempts=5, backoff=[1, 10]):
    supplier_id: int
    tags: list[str] = field(default_factory=list)

    async def handle(self) -> int:
        current_job().progress(1, 2)
        return self.supplier_id

    def middleware(self) -> Sequence[Middleware]:
        return [Timeout(seconds=300), WithoutOverlapping(key="k"), RateLimited(max=5, window=60), logged]


@app.worker_lifespan
async def resources(app: Queuety) -> AsyncIterator[None]:
    app.state.greeting = "hello"
    yield


@asynccontextmanager
async def own(api: FastAPI) -> AsyncIterator[dict[str, str]]:
    yield {"title": api.title}


api = FastAPI(lifespan=app.lifespan(own, queues=["imports"], concurrency=10))


async def use(connection: asyncpg.Connection, fake: FakeQueue) -> None:
    ref = await ImportProducts(supplier_id=7).dispatch(connection=connection, delay=timedelta(minutes=1), unique=True)
    assert_type(await ref.result(timeout=5), int)
    assert_type(await ref.info(), JobInfo)
    assert_type(await app.dispatch_many([ImportProducts(1), ImportProducts(2)]), list[JobRef[int]])
    assert_type(fake.dispatched(ImportProducts), list[ImportProducts])
    fake.assert_dispatched(ImportProducts, lambda job: job.supplier_id == 7, queue="imports")
    fake.assert_not_dispatched(ImportProducts(8))
    await drain(app, queues=["imports"])
