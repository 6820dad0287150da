"""Lifespans, worker hooks, and finding the open app."""

import asyncio
import logging
import signal
from contextlib import asynccontextmanager

import anyio
import pytest
from aiohttp import web
from fastapi import FastAPI, Request
from starlette.testclient import TestClient

from queuety_async import ConfigurationError, Job, Queuety, current_job
from tests.support import counts, eventually, note, sql

cli_app = Queuety()


@cli_app.worker_lifespan
async def greeting(app):
    app.state.greeting = "hello"
    yield
    note("closed")


class Greet(Job, max_attempts=1):
    async def handle(self) -> str:
        return current_job().app.state.greeting


class Parent(Job, max_attempts=1):
    async def handle(self) -> int:
        return (await Greet().dispatch(queue="nobody")).id


@pytest.fixture
def closed_app(dsn, schema):
    return Queuety(dsn, schema=schema)


async def workers_of(app):
    return await sql(app, "SELECT queues, concurrency FROM queuety.workers")


def test_the_users_lifespan_sits_between_the_app_and_its_worker(closed_app):
    app, seen = closed_app, []

    @asynccontextmanager
    async def own(api):
        app.state.greeting = f"hello from {api.title}"
        seen.append(await workers_of(app))
        yield {"first": await Greet().dispatch(queue="mail")}
        seen.append(await workers_of(app))

    api = FastAPI(title="shop", lifespan=app.lifespan(own, queues=iter(["mail"]), concurrency=7))

    @api.get("/")
    async def index(request: Request):
        seen.append(await workers_of(app))
        return [await request.state.first.result(30), await (await Greet().dispatch(queue="mail")).result(30)]

    for _ in range(2):  # Each client has an event loop of its own.
        with TestClient(api) as client:
            assert client.get("/").json() == ["hello from shop"] * 2
    assert seen == [[], [(["mail"], 7)], []] * 2


async def test_without_a_worker_the_app_only_dispatches(closed_app):
    web_app = web.Application()
    web_app.cleanup_ctx.append(closed_app.cleanup_ctx(worker=False))
    runner = web.AppRunner(web_app)
    await asyncio.create_task(runner.setup())
    await Greet().dispatch()
    assert (await workers_of(closed_app), await counts(closed_app)) == ([], {"pending": 1})
    await asyncio.create_task(runner.cleanup())
    with pytest.raises(ConfigurationError, match="no app is open"):
        await Greet().dispatch()


async def test_the_hosts_signal_handlers_and_logging_are_left_alone(closed_app):
    def settings():
        return [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)), *logging.root.handlers, logging.root.level]

    before = settings()
    async with closed_app.lifespan()(None):
        assert settings() == before


async def test_a_worker_whose_task_is_cancelled_by_its_host_says_so(closed_app, caplog):
    async with closed_app.lifespan()(None):
        (task,) = [task for task in asyncio.all_tasks() if task.get_name() == "queuety-worker"]
        task.cancel()
        await eventually(lambda: any(record.levelname == "CRITICAL" for record in caplog.records), 10)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda app: app.lifespan(concurrency=0), "concurrency must be"),
        (lambda app: app.cleanup_ctx(queues="mail"), "queues must be a list"),
        (lambda app: app.lifespan(queue="mail"), "queue"),
        (lambda app: app.lifespan(worker=False, concurrency=5), "concurrency has no meaning"),
        (lambda app: app.lifespan(worker=app.worker()), "worker must be True or False"),
        (lambda app: app.lifespan(FastAPI()), r"write lifespan=app.lifespan\(\)"),
        (lambda app: app.worker_lifespan(workers_of), "yields once"),
    ],
)
def test_a_slip_shows_as_the_web_app_is_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(Queuety())


async def test_a_hook_fills_the_state_under_the_command(app, workers, journal):
    ref = await Greet().dispatch()
    assert await workers.spawn("--drain").exited() == 0
    assert (await ref.result(30), len(journal("closed"))) == ("hello", 1)


async def test_workers_side_by_side_share_one_run_of_each_hook(app):
    events = []
    for name in "ab":

        @app.worker_lifespan
        async def hook(_app, name=name):
            events.append(f"open {name}")
            async with anyio.create_task_group():
                yield
            events.append(f"close {name}")

    for _ in range(2):
        first, second = await asyncio.gather(app.worker().__aenter__(), app.worker().__aenter__())
        await first.__aexit__()
        events.append("one left")
        await second.__aexit__()
    assert events == ["open a", "open b", "one left", "close b", "close a"] * 2


async def test_a_hook_that_fails_keeps_the_worker_from_starting(app, journal):
    app.worker_lifespan(greeting)

    @app.worker_lifespan
    async def broken(_app):
        raise ConnectionError("no cache")
        yield

    with pytest.raises(ConnectionError, match="no cache"):
        await app.worker().drain()
    assert (await workers_of(app), len(journal("closed"))) == ([], 1)


async def test_a_hook_that_hangs_is_cancelled_with_the_start(app, journal):
    @app.worker_lifespan
    async def hangs(_app):
        try:
            note("start")
            await asyncio.Event().wait()
            yield
        finally:
            note("end")

    starting = asyncio.create_task(app.worker().drain())
    await journal.wait("start")
    starting.cancel()
    await asyncio.wait([starting])
    assert (starting.cancelled(), len(journal("end"))) == (True, 1)


async def test_a_hook_whose_background_task_fails_is_logged_at_once(app, caplog):
    fail = asyncio.Event()

    async def refresh_token():
        await fail.wait()
        raise ConnectionError("token expired")

    @app.worker_lifespan
    async def refreshing(_app):
        async with asyncio.TaskGroup() as group:
            group.create_task(refresh_token())
            yield

    with pytest.raises(ExceptionGroup):
        async with app.worker():
            fail.set()
            await eventually(lambda: "token expired" in caplog.text)


async def test_a_job_dispatches_to_its_own_app_when_several_are_open(app, dsn):
    async with Queuety(dsn, schema=app.schema) as other, app.worker(["default"]):
        assert await (await other.dispatch(Parent())).result(30) == 2
