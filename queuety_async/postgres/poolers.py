"""Tells whether a session's state lasts from one transaction to the next, and copes where it does not."""

from __future__ import annotations

import asyncio
import re
import uuid
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import asyncpg

from .deadlines import responsive_timeout
from .statements import Sql

NOTIFICATION_TIMEOUT = 2.0

_BEGINS = re.compile(r"\s*(BEGIN|START TRANSACTION)\b(?![^;]*ISOLATION)[^;]*;?\s*$", re.IGNORECASE)
_MANAGES_TRANSACTIONS = re.compile(
    r"\s*(CALL|BEGIN|START|COMMIT|ROLLBACK|VACUUM|(CREATE|DROP|REINDEX)[\w\s]*\sCONCURRENTLY)\b", re.IGNORECASE
)


async def is_direct(connection: asyncpg.Connection, sql: Sql) -> bool:
    """Whether PostgreSQL itself greeted this connection. A proxy or a pooler makes up the greeting's process id."""
    # A statement without arguments is not prepared, so it leaves nothing on a pooler's shared backend.
    return await connection.execute(sql["is_backend"].format(pid=connection.get_server_pid())) == "SELECT 1"


async def shares_backends(first: asyncpg.Connection, second: asyncpg.Connection, sql: Sql) -> bool:
    """Test two connections to one address. Raises `TimeoutError` if there is proof of neither answer.

    Backends that change or coincide prove a transaction pooler, but steady ones may be luck. The proof of a session
    is a notification that reaches an idle client, since a transaction pooler gives an idle client no backend at all.
    """
    pids = [await connection.fetchval(sql["backend_pid"]) for connection in (first, second, first, second)]
    if pids[0] == pids[1] or pids[:2] != pids[2:]:
        return True
    channel, heard = f"queuety_probe_{uuid.uuid4().hex}", asyncio.Event()
    await first.add_listener(channel, lambda *_: heard.set())
    await second.execute(sql["notify_probe"], channel)
    async with responsive_timeout(NOTIFICATION_TIMEOUT):
        await heard.wait()
    return False


def _with_local_settings(method: Callable[..., Coroutine[Any, Any, Any]]) -> Any:
    async def wrapped(self: PooledConnection, query: str, *args: Any, **options: Any) -> Any:
        if not self.local_settings or self.is_in_transaction():
            return await method(self, query, *args, **options)
        if _BEGINS.match(query):
            return await method(self, f"{query}; {self.local_settings}", *args, **options)
        if _MANAGES_TRANSACTIONS.match(query):
            return await method(self, query, *args, **options)
        await self.execute("BEGIN")
        try:
            result = await method(self, query, *args, **options)
        except asyncpg.PostgresError as error:
            if getattr(error, "severity_en", None) == "ERROR":
                await self.execute("ROLLBACK")
            raise
        await self.execute("COMMIT")
        return result

    return wrapped


if TYPE_CHECKING:
    _Base = asyncpg.Connection[asyncpg.Record]
else:
    _Base = asyncpg.Connection


class PooledConnection(_Base):
    """A connection through a transaction pooler, where a setting lasts for one transaction.

    If the server's defaults would do harm, each statement gets a transaction that begins by overriding them.
    That costs two more round trips. A `CALL` is left alone, since a procedure cannot commit within a transaction block.
    """

    local_settings = ""

    async def override_harmful_defaults(self, sql: Sql) -> None:
        self.local_settings = await self.fetchval(sql["local_settings"]) or ""

    execute = _with_local_settings(asyncpg.Connection.execute)
    executemany = _with_local_settings(asyncpg.Connection.executemany)
    fetch = _with_local_settings(asyncpg.Connection.fetch)
    fetchrow = _with_local_settings(asyncpg.Connection.fetchrow)
    fetchval = _with_local_settings(asyncpg.Connection.fetchval)
