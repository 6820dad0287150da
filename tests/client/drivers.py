"""A transaction on each kind of connection that `connection=` takes, set up in ways that must not matter."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import asyncpg
import psycopg
from psycopg.rows import dict_row
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine


@dataclass
class Transaction:
    """An open transaction, which commits unless its block raises."""

    connection: Any
    execute: Any


@asynccontextmanager
async def on_asyncpg(dsn):
    connection = await asyncpg.connect(dsn)
    try:
        await connection.set_type_codec("json", schema="pg_catalog", encoder=repr, decoder=len)
        async with connection.transaction():
            yield Transaction(connection, connection.execute)
    finally:
        await connection.close()


@asynccontextmanager
async def on_asyncpg_pool(dsn):
    pool = asyncpg.create_pool(dsn, min_size=1, max_size=1)
    async with pool, pool.acquire() as connection, connection.transaction():
        yield Transaction(connection, connection.execute)


@asynccontextmanager
async def on_psycopg(dsn):
    options = {"row_factory": dict_row, "cursor_factory": psycopg.AsyncRawCursor}
    async with await psycopg.AsyncConnection.connect(dsn, **options) as connection:
        yield Transaction(connection, connection.execute)


def on_sqlalchemy(driver, *, session):
    connect = {"asyncpg": asyncpg.connect, "psycopg": psycopg.AsyncConnection.connect}[driver]

    @asynccontextmanager
    async def begin(dsn):
        engine = create_async_engine(f"postgresql+{driver}://", async_creator=lambda: connect(dsn))
        try:
            async with AsyncSession(engine) if session else engine.connect() as connection, connection.begin():
                yield Transaction(connection, lambda statement: connection.execute(text(statement)))
        finally:
            await engine.dispose()

    return begin


DRIVERS = {
    "asyncpg": on_asyncpg,
    "asyncpg-pool": on_asyncpg_pool,
    "psycopg": on_psycopg,
    "session-asyncpg": on_sqlalchemy("asyncpg", session=True),
    "session-psycopg": on_sqlalchemy("psycopg", session=True),
    "core-asyncpg": on_sqlalchemy("asyncpg", session=False),
    "core-psycopg": on_sqlalchemy("psycopg", session=False),
}
