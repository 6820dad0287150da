"""An app that several threads open, a lifespan with lazy annotations, and a session with several engines."""

import asyncio
import sys
import threading

import asyncpg
import pytest
from sqlalchemy import table
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_async import ConfigurationError, Job, Queuety
from tests.support import counts


class Noop(Job):
    async def handle(self): ...


async def test_of_four_threads_that_open_one_app_three_are_refused_and_it_stays_usable(dsn, schema):
    app = Queuety(dsn, schema=schema)
    start, all_have_tried = threading.Barrier(4), threading.Barrier(4)

    async def use():
        start.wait(30)
        try:
            async with app:
                await app.dispatch(Noop())
                all_have_tried.wait(30)
        except ConfigurationError as error:
            all_have_tried.wait(30)
            return str(error)
        return "opened"

    for _ in range(3):
        results = await asyncio.gather(*[asyncio.to_thread(asyncio.run, use()) for _ in range(4)])
        assert results.count("opened") == 1
        assert sum("another event loop" in result for result in results) == 3
    async with app:
        assert await counts(app) == {"pending": 3}


async def test_an_app_that_failed_to_open_on_one_loop_opens_on_another(dsn, schema):
    app = Queuety(dsn, schema=schema, auto_migrate=False)
    with pytest.raises(ConfigurationError, match="not installed"):
        await asyncio.to_thread(asyncio.run, app.__aenter__())
    app.auto_migrate = True
    async with app:
        assert await counts(app) == {}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
async def test_a_lifespan_may_be_annotated_with_a_name_that_exists_only_for_typing(dsn, schema):
    async def own(web_app: OnlyForTyping):  # noqa: F821
        yield {"ready": True}

    async with Queuety(dsn, schema=schema).lifespan(own, worker=False)(None) as state:
        assert state == {"ready": True}


async def test_a_session_with_binds_dispatches_in_the_transaction_of_its_only_engine(app):
    one, other = (
        create_async_engine("postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(app.dsn)) for _ in range(2)
    )
    async with AsyncSession(binds={table("orders"): one, table("customers"): one}) as session:
        await Noop().dispatch(connection=session)
        await session.rollback()
        await Noop().dispatch(connection=session)
        assert await counts(app) == {}
        await session.commit()
    assert await counts(app) == {"pending": 1}

    async with AsyncSession(binds={table("orders"): one, table("events"): other}) as session:
        with pytest.raises(ConfigurationError, match=r"2 PostgreSQL engines.*bind_arguments"):
            await Noop().dispatch(connection=session)
    await one.dispose()
