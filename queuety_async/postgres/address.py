"""Opens connections: picks a host, logs in, finds out what is behind it, and prepares the session."""

from __future__ import annotations

import inspect
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

import anyio
import asyncpg

from ..core.checks import printable
from ..core.errors import ConfigurationError, DatabaseError
from ..core.outage import Outage
from . import poolers
from .deadlines import responsive_timeout
from .dsn import Dsn, Host
from .statements import Sql

log = logging.getLogger("queuety_async")

CONNECT_TIMEOUT = 5.0
DRIVER_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

Password = str | Callable[[], str | Awaitable[str]]


class Address:
    """A DSN, and what is known of the server behind it. Only `place`, which has no password, is ever shown."""

    def __init__(self, dsn: str, password: Password | None = None, ssl: ssl.SSLContext | None = None) -> None:
        self._dsn = Dsn(dsn, ssl)
        self._password = password
        self._timeout = self._dsn.connect_timeout or CONNECT_TIMEOUT
        self._hosts = self._dsn.hosts
        self._is_pooler: dict[Host, bool] = {}
        self.place = self._dsn.place
        self.outage = Outage(self.place)
        self.pooled: bool | None = None
        """True if a session's locks, settings and LISTEN cannot be relied on. None until the first connection."""

    async def connect(self, sql: Sql) -> asyncpg.Connection:
        """Open a connection to the first host that answers. Raises `DatabaseError` or `ConfigurationError`."""
        password = await self._current_password()
        causes = []
        for host in self._hosts:
            try:
                connection = await self._connect_to(host, password, sql)
            except DRIVER_ERRORS as error:
                causes.append(self._explain(error))
                # It goes last, so that later connections do not wait for it again.
                self._hosts = [*(other for other in self._hosts if other != host), host]
            else:
                self.outage.end()
                return connection
        raise self._unreachable("; ".join(causes))

    def _unreachable(self, cause: str) -> DatabaseError:
        return DatabaseError(f"cannot connect to PostgreSQL at {self.place}: {cause}", outage=self.outage)

    async def _connect_to(self, host: Host, password: str | None, sql: Sql) -> asyncpg.Connection:
        if host not in self._is_pooler:
            with _closed_on_error(await self._open(host, password, pooled=False)) as connection:
                async with responsive_timeout(self._timeout):
                    is_direct = await poolers.is_direct(connection, sql)
                if is_direct:
                    self._is_pooler[host] = False
                    return await self._prepare(connection, sql, pooled=False)
            connection.terminate()
            await self._probe(host, password, sql)
        pooled = self._is_pooler.get(host, True)
        with _closed_on_error(await self._open(host, password, pooled=pooled)) as connection:
            return await self._prepare(connection, sql, pooled=pooled)

    async def _probe(self, host: Host, password: str | None, sql: Sql) -> None:
        """If the test cannot be finished, the host counts as a pooler until the next connection tests it again."""
        with ExitStack() as closers:
            try:
                pair = []
                for _ in range(2):
                    pair.append(await self._open(host, password, pooled=True))
                    closers.callback(pair[-1].terminate)
                async with responsive_timeout(self._timeout):
                    self._is_pooler[host] = await poolers.shares_backends(pair[0], pair[1], sql)
            except DRIVER_ERRORS as error:
                log.warning("cannot tell whether %s keeps sessions: %s", self.place, self._explain(error))

    async def _prepare(self, connection: asyncpg.Connection, sql: Sql, *, pooled: bool) -> asyncpg.Connection:
        async with responsive_timeout(self._timeout):
            if pooled:
                await cast(poolers.PooledConnection, connection).override_harmful_defaults(sql)
            else:
                await connection.execute(sql["session_settings"])
        self.pooled = pooled
        return connection

    async def _open(self, host: Host, password: str | None, *, pooled: bool) -> asyncpg.Connection:
        """Through a pooler it caches no statements, since the backend changes."""
        try:
            async with responsive_timeout(self._timeout):
                connection: asyncpg.Connection = await asyncpg.connect(
                    **self._dsn.arguments(host),
                    password=password,
                    timeout=cast(float, None),  # The driver's own would count by the wall clock.
                    connection_class=poolers.PooledConnection if pooled else asyncpg.Connection,
                    statement_cache_size=0 if pooled else 100,
                    max_cached_statement_lifetime=0,
                )
        except asyncpg.ClientConfigurationError as error:
            raise self._dsn.invalid(str(error)) from None
        except ssl.SSLError:  # A certificate's error is a ValueError too.
            raise
        except (ValueError, IndexError, OverflowError):  # Their messages may quote the password.
            raise ConfigurationError(f"the DSN for {self.place} has a bad host, port or option") from None
        for option in self._dsn.socket_options:
            with suppress(OSError):  # A Unix socket has no TCP options.
                socket_of(connection).setsockopt(*option)
        return connection

    async def _current_password(self) -> str | None:
        if not callable(self._password):
            return self._password
        try:
            async with responsive_timeout(self._timeout):
                # A plain function may block. With a limiter of its own, it does not queue behind jobs' threads.
                password: Any = await anyio.to_thread.run_sync(
                    self._password, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
                )
                if inspect.isawaitable(password):
                    password = await password
        except Exception as error:
            raise self._unreachable(f"the password callback raised {type(error).__name__}") from error
        if not isinstance(password, str):
            raise ConfigurationError(f"the password callback must return a str, not a {type(password).__name__}")
        return password

    def _explain(self, error: Exception) -> str:
        cause = printable(str(error)) or f"no answer in {self._timeout:g} s"
        if isinstance(error, ssl.SSLCertVerificationError) and self._dsn.wants_channel_binding:
            cause += " (channel_binding=require is met by verifying the certificate: name its issuer in sslrootcert)"
        return cause


def socket_of(connection: asyncpg.Connection) -> socket.socket:
    found: socket.socket = connection._transport.get_extra_info("socket")  # type: ignore[attr-defined]
    return found


@contextmanager
def _closed_on_error(connection: asyncpg.Connection) -> Iterator[asyncpg.Connection]:
    try:
        yield connection
    except BaseException:
        connection.terminate()
        raise
