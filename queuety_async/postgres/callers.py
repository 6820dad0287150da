"""Runs a statement in a caller's own transaction, on a driver that is not imported here."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import asyncpg
from asyncpg.pool import PoolConnectionProxy

from ..blocking.calls import current_call
from ..core.errors import ConfigurationError
from .arrays import text_array_text

_Statement = tuple[str, dict[str, Any]]


async def fetch_row(connection: Any, text: str, *args: Any, needs_transaction: bool = False) -> Any:
    """The driver's own errors pass through, since the caller's transaction is what they concern."""
    if isinstance(connection, asyncpg.Connection | PoolConnectionProxy):
        _refuse_if(needs_transaction and not connection.is_in_transaction())
        (row,) = await connection.fetch(text, *args)
        return row
    if _is_a(connection, "psycopg", "AsyncConnection"):
        _refuse_if(needs_transaction and _psycopg_commits_at_once(connection))
        async with sys.modules["psycopg"].AsyncCursor(connection, row_factory=lambda _: tuple) as cursor:
            await cursor.execute(*_for_psycopg(text, args))
            return await cursor.fetchone()
    if _is_a(connection, "sqlalchemy.ext.asyncio", "AsyncSession", "async_scoped_session"):
        session = connection() if callable(connection) else connection
        try:
            connection = await session.connection()
        except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
            connection = await session.connection(bind_arguments=_only_bind(session.sync_session, "await "))
    if _is_a(connection, "sqlalchemy.ext.asyncio", "AsyncConnection") and connection.dialect.name == "postgresql":
        _refuse_if(needs_transaction and (await connection.get_raw_connection()).dbapi_connection.autocommit)
        # Through SQLAlchemy, not the driver beneath it, which may not have been sent BEGIN yet.
        statement = (text, args) if connection.dialect.driver == "asyncpg" else _for_psycopg(text, args)
        return (await connection.exec_driver_sql(*statement)).one()
    if fetch := _blocking_fetch_for(connection):
        call = current_call.get()
        if call is None or call.is_over:
            raise TypeError(
                "a blocking connection would block the event loop: use it in a thread, with dispatch_sync(), "
                "complete_sync() or app.call_sync()"
            )
        return await call.in_thread(partial(fetch, connection, _for_psycopg(text, args), needs_transaction))
    raise TypeError(
        "connection must be an asyncpg connection, a psycopg AsyncConnection, or a SQLAlchemy AsyncSession or "
        f"AsyncConnection on PostgreSQL, not a {_name_of(connection)}"
        if current_call.get() is None
        else _not_blocking(connection)
    )


def check_blocking(connection: Any) -> None:
    """Raises `TypeError` unless this is None, or a connection that a blocking call can use."""
    if connection is not None and _blocking_fetch_for(connection) is None:
        raise TypeError(_not_blocking(connection))


def _not_blocking(connection: Any) -> str:
    return (
        "in blocking code, connection must be a psycopg Connection, a SQLAlchemy Session or Connection, or a Django "
        f"connection, on PostgreSQL, not a {_name_of(connection)}"
    )


def _name_of(connection: object) -> str:
    return f"{type(connection).__module__}.{type(connection).__qualname__}"


def _blocking_fetch_for(connection: Any) -> Callable[[Any, _Statement, bool], Any] | None:
    """It looks only at the type. Django's connections and scoped sessions differ from one thread to another."""
    if _is_a(connection, "psycopg", "Connection"):
        return _fetch_with_psycopg
    if _is_a(connection, "sqlalchemy.orm", "Session", "scoped_session"):
        return _fetch_with_session
    if _is_a(connection, "sqlalchemy.engine", "Connection"):
        return _fetch_with_sqlalchemy
    if _is_a(connection, "django.utils.connection", "ConnectionProxy"):
        return _fetch_with_django
    return _fetch_with_django if _is_a(connection, "django.db.backends.base.base", "BaseDatabaseWrapper") else None


def _fetch_with_psycopg(connection: Any, statement: _Statement, needs_transaction: bool) -> Any:
    _refuse_if(needs_transaction and _psycopg_commits_at_once(connection))
    with sys.modules["psycopg"].Cursor(connection, row_factory=lambda _: tuple) as cursor:
        return cursor.execute(*statement).fetchone()


def _fetch_with_session(session: Any, statement: _Statement, needs_transaction: bool) -> Any:
    session = session() if callable(session) else session
    try:
        connection = session.connection()
    except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
        connection = session.connection(bind_arguments=_only_bind(session))
    return _fetch_with_sqlalchemy(connection, statement, needs_transaction)


def _fetch_with_sqlalchemy(connection: Any, statement: _Statement, needs_transaction: bool) -> Any:
    if connection.dialect.driver not in ("psycopg", "psycopg2"):
        raise TypeError(f"connection must be on PostgreSQL through psycopg, not through {connection.dialect.driver}")
    _refuse_if(needs_transaction and connection.connection.dbapi_connection.autocommit)
    return connection.exec_driver_sql(*statement).one()


def _fetch_with_django(connection: Any, statement: _Statement, needs_transaction: bool) -> Any:
    if connection.vendor != "postgresql":
        raise TypeError(f"connection must be on PostgreSQL, not on {connection.vendor}")
    _refuse_if(needs_transaction and connection.get_autocommit())
    with connection.cursor() as cursor:
        cursor.execute(*statement)
        return cursor.fetchone()


def _psycopg_commits_at_once(connection: Any) -> bool:
    return bool(connection.autocommit and connection.info.transaction_status.name == "IDLE")


def _only_bind(session: Any, awaited: str = "") -> dict[str, Any]:
    """Names the engine of a SQLAlchemy session that is bound to its engines table by table, with `binds=`."""
    binds = {bind for bind in session.binds.values() if bind.dialect.name == "postgresql"}
    if len(binds) != 1:
        raise ConfigurationError(
            f"the session is bound to {len(binds)} PostgreSQL engines, so say which one holds the queue: pass "
            f'connection={awaited}session.connection(bind_arguments={{"mapper": YourModel}})'
        ) from None
    return {"bind": binds.pop()}


def _refuse_if(commits_at_once: bool) -> None:
    if commits_at_once:
        raise ConfigurationError(
            "the connection is not in a transaction, so this would not commit together with your writes: "
            "begin one, as with `async with connection.transaction():` or `with transaction.atomic():`"
        )


def _is_a(value: object, module: str, *classes: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], c) for c in classes))


def _for_psycopg(text: str, args: tuple[Any, ...]) -> _Statement:
    named = re.sub(r"\$(\d+)", r"%(\1)s", text.replace("%", "%%"))
    return named, {str(n): _psycopg_argument(arg) for n, arg in enumerate(args, 1)}


def _psycopg_argument(value: Any) -> Any:
    """psycopg escapes a list's strings with a regular expression, which takes 20 ms for 100 kB of JSON."""
    is_texts = isinstance(value, list) and value and all(type(item) is str for item in value)
    return text_array_text(value) if is_texts else value
