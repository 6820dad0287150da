"""Runs a statement in a caller's own transaction, on a driver that is not imported here."""

from __future__ import annotations

import re
import sys
from typing import Any

import asyncpg
from asyncpg.pool import PoolConnectionProxy


async def fetch_row(connection: Any, text: str, *args: Any) -> Any:
    """The driver's own errors pass through, since the caller's transaction is what they concern."""
    if isinstance(connection, asyncpg.Connection | PoolConnectionProxy):
        (row,) = await connection.fetch(text, *args)
        return row
    if _is_a(connection, "psycopg", "AsyncConnection"):
        async with sys.modules["psycopg"].AsyncCursor(connection, row_factory=lambda _: tuple) as cursor:
            await cursor.execute(_with_percents(text), args)
            return await cursor.fetchone()
    if _is_a(connection, "sqlalchemy.ext.asyncio", "AsyncSession", "async_scoped_session"):
        connection = await connection.connection()
    if _is_a(connection, "sqlalchemy.ext.asyncio", "AsyncConnection") and connection.dialect.name == "postgresql":
        # Through SQLAlchemy, not the driver beneath it, which may not have been sent BEGIN yet.
        text = text if connection.dialect.driver == "asyncpg" else _with_percents(text)
        return (await connection.exec_driver_sql(text, args)).one()
    kind = type(connection)
    raise TypeError(
        "connection must be an asyncpg connection, a psycopg AsyncConnection, or a SQLAlchemy AsyncSession or "
        f"AsyncConnection on PostgreSQL, not a {kind.__module__}.{kind.__qualname__}"
    )


def _is_a(value: object, module: str, *classes: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], c) for c in classes))


def _with_percents(text: str) -> str:
    return re.sub(r"\$\d+", "%s", text)
