"""One connection, which reconnects when next used and puts a deadline on every statement."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, TypeVar
from weakref import WeakSet

import asyncpg
import msgspec

from ..core.checks import printable
from ..core.errors import DatabaseError
from .address import CONNECT_TIMEOUT as CONNECT_TIMEOUT
from .address import DRIVER_ERRORS, Address, socket_of
from .compatibility import FUNCTIONS_ARE_GONE, are_functions_gone
from .deadlines import Deadline
from .statements import Sql

T = TypeVar("T")

QUERY_TIMEOUT = 9.0
RECENT_STATEMENTS = 32


class Connection:
    """Runs statements one at a time. Every failure is a `DatabaseError`.

    A cancelled or overdue statement costs the connection: nothing else is sure to leave it clean.
    Timeouts are in seconds during which the event loop was responsive.
    """

    def __init__(self, address: Address, sql: Sql, *, timeout: float = QUERY_TIMEOUT) -> None:
        self._address = address
        self._sql = sql
        self._timeout = timeout
        self._connection: asyncpg.Connection | None = None
        self._turn = asyncio.Lock()
        self._users = 0  # The lock looks free between one user and the next.
        self._deadline = Deadline(self._give_up)
        self._durations: deque[float] = deque(maxlen=RECENT_STATEMENTS)
        self._overdue = False
        _connections.add(self)

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.is_closed()

    @property
    def is_idle(self) -> bool:
        """Whether a statement would be sent at once."""
        return self.is_connected and not self._users

    @property
    def round_trip(self) -> float:
        """Seconds to the server and back, at most: the least that a recent statement took. 0 before connecting."""
        return min(self._durations, default=0.0)

    async def connect(self) -> None:
        """Open the connection now, unless it is open. Raises `DatabaseError`, or `ConfigurationError` for a bad DSN."""
        if not self.is_connected:
            # The statement gives `round_trip` its first measure.
            await self.run(lambda connection: connection.execute(self._sql["backend_pid"]))

    async def fetch(self, query: str, *args: Any, timeout: float | None = None) -> list[asyncpg.Record]:
        """Run the named statement from a `queries.sql`."""
        text = self._sql[query]
        return await self.run(lambda connection: connection.fetch(text, *args), timeout)

    async def call(self, procedure: str, arguments: msgspec.Struct) -> asyncpg.Record:
        """Call a procedure, with the fields of `arguments` as its arguments of the same names."""
        text, values = self._sql.call(procedure, arguments.__struct_fields__), msgspec.structs.astuple(arguments)
        (row,) = await self.run(lambda connection: connection.fetch(text, *values))
        return row

    async def run(self, work: Callable[[asyncpg.Connection], Awaitable[T]], timeout: float | None = None) -> T:
        """Call `work` with the driver's connection, opening it first if need be. It is never retried."""
        self._users += 1
        try:
            async with self._turn:
                return await self._run(work, timeout)
        finally:
            self._users -= 1

    async def _run(self, work: Callable[[asyncpg.Connection], Awaitable[T]], timeout: float | None) -> T:
        connection = self._connection
        if connection is None or connection.is_closed():
            connection = self._connection = await self._address.connect(self._sql)
            self._durations.clear()
        timeout = timeout or self._timeout
        self._overdue = False
        self._deadline.start(timeout)
        started = perf_counter()
        try:
            result = await work(connection)
        except DRIVER_ERRORS as error:
            raise self._explain(error, timeout) from error
        except BaseException:
            self.close()
            raise
        finally:
            self._deadline.stop()
        self._durations.append(perf_counter() - started)
        return result

    def close(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection = None

    def disown(self) -> None:
        """In a forked child, whose copy of the socket would keep a killed parent's session and locks alive."""
        if self._connection is not None and not self._connection.is_closed():
            with open(os.devnull, "r+b") as nothing:
                os.dup2(nothing.fileno(), socket_of(self._connection).fileno(), inheritable=False)

    def _give_up(self) -> None:
        self._overdue = True
        self.close()

    def _explain(self, error: Exception, timeout: float) -> DatabaseError:
        sqlstate = getattr(error, "sqlstate", None)
        if getattr(error, "severity_en", None) == "ERROR" and self._connection is not None:
            if isinstance(error, asyncpg.ReadOnlySQLTransactionError) or self._connection.is_in_transaction():
                self.close()  # After a failover, the same address may lead to the new primary.
            cause = printable(str(error)) + (f" {FUNCTIONS_ARE_GONE}" if are_functions_gone(error) else "")
            return DatabaseError(f"PostgreSQL refused a statement: {cause}", sqlstate=sqlstate)
        self.close()
        cause = f"no answer in {timeout:g} s" if self._overdue else printable(str(error))
        return DatabaseError(
            f"lost the connection to PostgreSQL at {self._address.place}: {cause}",
            may_have_committed=True,
            outage=self._address.outage,
        )


_connections: WeakSet[Connection] = WeakSet()


def _disown_all() -> None:
    for connection in _connections:
        connection.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
