"""An app's way to its database: a small pool for short statements, and connections for a part to keep."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import asyncpg

from ..core.errors import ConfigurationError, DatabaseError
from .connection import QUERY_TIMEOUT, Address, Connection
from .statements import Sql

T = TypeVar("T")

POOL_SIZE = 4
DEADLOCK_RETRIES = 3


class Database:
    """Connections open on first use, so an app that only dispatches now and then has one."""

    def __init__(self, sql: Sql, dsn: str, direct_dsn: str | None = None) -> None:
        self.sql = sql
        self.address = Address(dsn)
        self.direct = Address(direct_dsn) if direct_dsn else self.address
        self._pool = [self.connection() for _ in range(POOL_SIZE)]
        self._idle: asyncio.LifoQueue[Connection] = asyncio.LifoQueue()
        self._closed = False
        for pooled in self._pool:
            self._idle.put_nowait(pooled)

    def connection(self, *, direct: bool = False, timeout: float = QUERY_TIMEOUT) -> Connection:
        """A connection for the caller to keep, and close."""
        return Connection(self.direct if direct else self.address, self.sql, timeout=timeout)

    async def fetch(self, query: str, *args: Any, timeout: float | None = None) -> list[asyncpg.Record]:
        """Run the named statement from `queries/` on a pooled connection, and again if it loses a deadlock."""
        text, retries = self.sql[query], DEADLOCK_RETRIES
        while True:
            try:
                return await self.run(lambda connection: connection.fetch(text, *args), timeout)
            except DatabaseError as error:
                if error.sqlstate != asyncpg.DeadlockDetectedError.sqlstate or not retries:
                    raise
                retries -= 1

    async def check_isolation(self) -> None:
        """Limits and locks need "read committed", which a connection through a pooler cannot set for itself."""
        if not self.address.pooled:
            return
        level = await self.run(lambda connection: connection.fetchval("SHOW default_transaction_isolation"))
        if level != "read committed":
            raise ConfigurationError(
                f"transactions through the pooler at {self.address.place} are {level}, under which a worker's "
                "limits and locks cannot work. Give the worker a direct DSN as its only one, or run: "
                "ALTER ROLE … SET default_transaction_isolation = 'read committed'"
            )

    async def run(self, work: Callable[[asyncpg.Connection], Awaitable[T]], timeout: float | None = None) -> T:
        pooled = await self._wait_for_connection() if self._idle.empty() else self._idle.get_nowait()
        try:
            if self._closed:
                raise ConfigurationError("the app has been closed")
            return await pooled.run(work, timeout)
        finally:
            self._idle.put_nowait(pooled)

    async def _wait_for_connection(self) -> Connection:
        try:
            async with asyncio.timeout(QUERY_TIMEOUT):
                return await self._idle.get()
        except TimeoutError:
            raise DatabaseError(
                f"every connection to PostgreSQL at {self.address.place} stayed busy for {QUERY_TIMEOUT:g} s"
            ) from None

    def close(self) -> None:
        self._closed = True
        for pooled in self._pool:
            pooled.close()
