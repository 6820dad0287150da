"""Runs a statement in a caller's own transaction, on a driver that is not imported here."""

from __future__ import annotations

import re
import sys
from typing import Any

import asyncpg
from asyncpg.pool import PoolConnectionProxy

from ..core.errors import ConfigurationError


async def fetch_row(connection: Any, text: str, *args: Any, needs_transaction: bool = False) -> Any:
    """The driver's own errors pass through, since the caller's transaction is what they concern."""
    if isinstance(connection, asyncpg.Connection | PoolConnectionProxy):
        _refuse_if(needs_transaction and not connection.is_in_transaction())
        (row,) = await connection.fetch(text, *args)
        return row
    if _is_a(connection, "psycopg", "AsyncConnection"):
        _refuse_if(needs_transaction and connection.autocommit and connection.info.transaction_status.name == "IDLE")
        async with sys.modules["psycopg"].AsyncCursor(connection, row_factory=lambda _: tuple) as cursor:
            await cursor.execute(*_for_psycopg(text, args))
            return await cursor.fetchone()
    if _is_a(connection, "sqlalchemy.ext.asyncio", "AsyncSession", "async_scoped_session"):
        connection = await _connection_of(connection)
    if _is_a(connection, "sqlalchemy.ext.asyncio", "AsyncConnection") and connection.dialect.name == "postgresql":
        _refuse_if(needs_transaction and (await connection.get_raw_connection()).dbapi_connection.autocommit)
        # Through SQLAlchemy, not the driver beneath it, which may not have been sent BEGIN yet.
        statement = (text, args) if connection.dialect.driver == "asyncpg" else _for_psycopg(text, args)
        return (await connection.exec_driver_sql(*statement)).one()
    kind = type(connection)
    raise TypeError(
        "connection must be an asyncpg connection, a psycopg AsyncConnection, or a SQLAlchemy AsyncSession or "
        f"AsyncConnection on PostgreSQL, not a {kind.__module__}.{kind.__qualname__}"
    )


async def _connection_of(session: Any) -> Any:
    """The connection of a SQLAlchemy session, which may be bound to its engines table by table, with `binds=`."""
    if _is_a(session, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        session = session()
    try:
        return await session.connection()
    except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
        binds = {bind for bind in session.sync_session.binds.values() if bind.dialect.name == "postgresql"}
    if len(binds) != 1:
        raise ConfigurationError(
            f"the session is bound to {len(binds)} PostgreSQL engines, so say which one holds the queue: pass "
            'connection=await session.connection(bind_arguments={"mapper": YourModel})'
        )
    return await session.connection(bind_arguments={"bind": binds.pop()})


def _refuse_if(commits_at_once: bool) -> None:
    if commits_at_once:
        raise ConfigurationError(
            "the connection is not in a transaction, so this would not commit together with your writes: "
            "begin one, as with `async with connection.transaction():`"
        )


def _is_a(value: object, module: str, *classes: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], c) for c in classes))


def _for_psycopg(text: str, args: tuple[Any, ...]) -> tuple[str, dict[str, Any]]:
    named = re.sub(r"\$(\d+)", r"%(\1)s", text.replace("%", "%%"))
    return named, {str(n): arg for n, arg in enumerate(args, 1)}
