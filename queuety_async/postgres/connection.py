"""One connection, which reconnects when next used and puts a deadline on every statement."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from weakref import WeakSet

import asyncpg

from ..core.checks import printable
from ..core.errors import ConfigurationError, DatabaseError
from .statements import Sql

T = TypeVar("T")

CONNECT_TIMEOUT = 5.0
QUERY_TIMEOUT = 9.0

_DRIVER_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_DSN = re.compile(
    r"postgres(?:ql)?(?P<driver>\+\w+)?://(?:[^/?#@]*@|(?![^/?]*:[^/?]*[/?].*@))"
    r"(?P<place>(?:(?:[\w.%-]+|\[[\w:.%]+\])(?::\d+)?,?)*+(?::\d+)?(?:/[^?#@]*)?)(?:\?(?:[^=#@]*=[^#]*)?)?"
)


class Address:
    """A DSN, and what is known of the server behind it. Only `place`, which has no password, is ever shown."""

    def __init__(self, dsn: str) -> None:
        match = _DSN.fullmatch(dsn.strip())
        if not match:
            raise ConfigurationError(
                'the DSN must be "embedded", or look like postgresql://user:password@host:5432/database, '
                "with any @ / ? or # in the password percent-encoded"
            )
        self._dsn = match[0].replace(match["driver"] or "", "", 1)
        self.place = printable(match["place"]) or "the default socket"
        self.pooled: bool | None = None

    async def connect(self, sql: Sql) -> asyncpg.Connection:
        """Open a connection. Through a pooler it caches no statements, since the server behind it changes."""
        connection = await self._open(cache=self.pooled is False)
        try:
            if self.pooled is None:
                # A pooler makes up the process id that it greets a client with.
                self.pooled = await connection.fetchval(sql["backend_pid"]) != connection.get_server_pid()
                if not self.pooled:
                    await connection.close()
                    connection = await self._open(cache=True)
            if not self.pooled:
                await connection.execute(sql["session_settings"])
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def _open(self, *, cache: bool) -> asyncpg.Connection:
        try:
            return await asyncpg.connect(
                self._dsn,
                statement_cache_size=100 if cache else 0,
                max_cached_statement_lifetime=0,
                server_settings={"application_name": "queuety-async"},
            )
        except asyncpg.ClientConfigurationError as error:
            raise ConfigurationError(f"the DSN for {self.place} is not valid: {error}") from None
        except (ValueError, IndexError, OverflowError):  # Their messages may quote the password.
            raise ConfigurationError(f"the DSN for {self.place} has a bad host, port or option") from None


class Connection:
    """Runs statements one at a time. Every failure is a `DatabaseError`.

    A cancelled or overdue statement costs the connection: nothing else is sure to leave it clean.
    """

    def __init__(self, address: Address, sql: Sql, *, timeout: float = QUERY_TIMEOUT) -> None:
        self._address = address
        self._sql = sql
        self._timeout = timeout
        self._connection: asyncpg.Connection | None = None
        self._turn = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._overdue = False
        _connections.add(self)

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.is_closed()

    async def fetch(self, query: str, *args: Any, timeout: float | None = None) -> list[asyncpg.Record]:
        """Run the named statement from `queries/`."""
        text = self._sql[query]
        return await self.run(lambda connection: connection.fetch(text, *args), timeout)

    async def run(self, work: Callable[[asyncpg.Connection], Awaitable[T]], timeout: float | None = None) -> T:
        async with self._turn:
            connection = self._connection
            if connection is None or connection.is_closed():
                connection = self._connection = await self._connect()
            timeout = timeout or self._timeout
            self._overdue = False
            self._timer = asyncio.get_running_loop().call_later(timeout, self._last_call)
            try:
                return await work(connection)
            except _DRIVER_ERRORS as error:
                raise self._explain(error, timeout) from error
            except BaseException:
                self.close()
                raise
            finally:
                self._timer.cancel()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection = None

    def disown(self) -> None:
        """In a forked child, whose copy of the socket would keep a killed parent's session and locks alive."""
        if self._connection is not None and not self._connection.is_closed():
            with open(os.devnull, "r+b") as nothing:
                transport = self._connection._transport  # type: ignore[attr-defined]
                os.dup2(nothing.fileno(), transport.get_extra_info("socket").fileno(), inheritable=False)

    async def _connect(self) -> asyncpg.Connection:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                return await self._address.connect(self._sql)
        except _DRIVER_ERRORS as error:
            cause = printable(str(error)) or f"no answer in {CONNECT_TIMEOUT:g} s"
            raise DatabaseError(f"cannot connect to PostgreSQL at {self._address.place}: {cause}") from None

    def _last_call(self) -> None:
        # If the event loop was blocked, the answer may be here unread. So the deadline has two steps.
        self._timer = asyncio.get_running_loop().call_later(1, self._give_up)

    def _give_up(self) -> None:
        self._overdue = True
        self.close()

    def _explain(self, error: Exception, timeout: float) -> DatabaseError:
        sqlstate = getattr(error, "sqlstate", None)
        if getattr(error, "severity_en", None) == "ERROR" and self._connection is not None:
            if isinstance(error, asyncpg.ReadOnlySQLTransactionError) or self._connection.is_in_transaction():
                self.close()  # After a failover, the same address may lead to the new primary.
            return DatabaseError(f"PostgreSQL refused a statement: {printable(str(error))}", sqlstate=sqlstate)
        self.close()
        cause = f"no answer in {timeout:g} s" if self._overdue else printable(str(error))
        return DatabaseError(
            f"lost the connection to PostgreSQL at {self._address.place}: {cause}", may_have_committed=True
        )


_connections: WeakSet[Connection] = WeakSet()


def _disown_all() -> None:
    for connection in _connections:
        connection.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
