"""An app's way to its database: a small pool for short statements, and connections for a part to keep."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from ssl import SSLContext
from typing import Any, TypeVar

import asyncpg

from ..core.errors import ConfigurationError, DatabaseError
from .address import Address, Password
from .connection import QUERY_TIMEOUT, Connection
from .deadlines import responsive_timeout
from .statements import Sql

T = TypeVar("T")

POOL_SIZE = 4
CONFLICT_RETRIES = 5
# PostgreSQL has rolled the transaction back in favour of another: a deadlock, or a serialization failure.
CONFLICTS = ("40P01", "40001")


class Database:
    """Connections open on first use, so an app that only dispatches now and then has one."""

    def __init__(
        self,
        sql: Sql,
        dsn: str,
        direct_dsn: str | None = None,
        *,
        password: Password | None = None,
        ssl: SSLContext | None = None,
    ) -> None:
        self.sql = sql
        self.address = Address(dsn, password, ssl)
        self.direct = Address(direct_dsn, password, ssl) if direct_dsn else self.address
        self._pool = [self.connection() for _ in range(POOL_SIZE)]
        self._idle: asyncio.LifoQueue[Connection] = asyncio.LifoQueue()
        self._closed = False
        for pooled in self._pool:
            self._idle.put_nowait(pooled)

    def connection(self, *, direct: bool = False, timeout: float = QUERY_TIMEOUT) -> Connection:
        """A connection for the caller to keep, and close."""
        return Connection(self.direct if direct else self.address, self.sql, timeout=timeout)

    async def fetch(self, query: str, *args: Any, timeout: float | None = None) -> list[asyncpg.Record]:
        """Run the named statement, as `run` does."""
        text = self.sql[query]
        return await self.run(lambda connection: connection.fetch(text, *args), timeout)

    async def run(self, work: Callable[[asyncpg.Connection], Awaitable[T]], timeout: float | None = None) -> T:
        """Call `work` with one of the pool's connections. Raises `DatabaseError`.

        After a deadlock or a serialization failure it is called again, so it must be one transaction or safe to repeat.
        """
        retries = 0
        while True:
            pooled = await self._wait_for_connection() if self._idle.empty() else self._idle.get_nowait()
            try:
                if self._closed:
                    raise ConfigurationError("the app has been closed")
                return await pooled.run(work, timeout)
            except DatabaseError as error:
                if error.sqlstate not in CONFLICTS or retries == CONFLICT_RETRIES:
                    raise
            finally:
                self._idle.put_nowait(pooled)
            retries += 1
            await asyncio.sleep(random.uniform(0, 0.005 * 2**retries))

    async def _wait_for_connection(self) -> Connection:
        try:
            async with responsive_timeout(QUERY_TIMEOUT):
                return await self._idle.get()
        except TimeoutError:
            raise DatabaseError(
                f"every connection to PostgreSQL at {self.address.place} stayed busy for {QUERY_TIMEOUT:g} s"
            ) from None

    def close(self) -> None:
        self._closed = True
        for pooled in self._pool:
            pooled.close()
