"""The worker's identity: one connection that carries its liveness lock, LISTEN and its jobs' advisory locks."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from time import monotonic
from typing import Any, Protocol

import asyncpg
import msgspec

from ..core.errors import ConfigurationError, DatabaseError
from ..core.job import registry
from ..postgres.compatibility import OutdatedRelease, check_compatibility
from ..postgres.connection import CONNECT_TIMEOUT
from ..postgres.database import Database
from ..postgres.messages import Message, read_message

BEAT_EVERY = 1.0
# Others give a worker up once it has looked dead for GRACE: its session gone, or silent for SILENCE.
# It doubts itself sooner in each case, so that it stops its lock holders before they are replaced.
GRACE = 2.0
SILENCE = 30.0
TRUST_AFTER_LOSS = 1.5
TRUST_AFTER_BEAT = 20.0
# Trust that is this far from running out is from a heartbeat too recent for anyone to have given the worker up.
FRESH_TRUST = TRUST_AFTER_BEAT - GRACE + 0.1


class Listener(Protocol):
    def on_message(self, message: Message) -> None: ...
    def on_clock_stepped_back(self) -> None: ...
    def on_joined(self) -> None: ...
    def on_replaced(self) -> None: ...
    def on_lost(self) -> None: ...
    def on_outdated(self, error: OutdatedRelease) -> None: ...


class Session:
    def __init__(self, db: Database, queues: list[str] | None, concurrency: int, listener: Listener) -> None:
        self._db = db
        self._connection = db.connection(direct=True)
        self._profile = queues, concurrency
        self._listener = listener
        self._joined: asyncpg.Connection | None = None
        self._published = 0
        self._missing: dict[tuple[int, datetime], float] = {}
        self._lost_at: float | None = None
        self._patient_until = 0.0
        self._server_time: datetime | None = None
        self.id: int | None = None
        self.trusted_until = 0.0
        self.renewed_at = monotonic()
        self.lock_allowance = 0
        """How many advisory locks its jobs may hold: its share of half of the server's lock table."""

    @property
    def is_connected(self) -> bool:
        return self._joined is not None and not self._joined.is_closed()

    @property
    def is_trusted(self) -> bool:
        """Whether it is certain that nobody has given this worker up for dead."""
        return monotonic() < self.trusted_until

    @property
    def is_freshly_trusted(self) -> bool:
        return self.trusted_until - monotonic() >= FRESH_TRUST

    def extend(self, sent_at: float) -> None:
        """A heartbeat that was sent then, on this connection or another, has been answered."""
        trust = TRUST_AFTER_BEAT if self.is_connected else TRUST_AFTER_LOSS
        self.trusted_until = max(self.trusted_until, sent_at + trust)

    async def fetch(self, query: str, *args: Any) -> list[asyncpg.Record]:
        async def work(connection: asyncpg.Connection) -> list[asyncpg.Record]:
            await self._join(connection)
            return await connection.fetch(self._db.sql[query], *args)

        return await self._connection.run(work)

    async def check_release(self) -> None:
        """Raise `OutdatedRelease` if the schema no longer lets this release work, or is about not to."""
        (versions,) = await self._connection.fetch("compatibility")
        check_compatibility(self._db.sql.schema, *versions)

    async def connect(self) -> None:
        await self._connection.run(self._join)

    async def _join(self, connection: asyncpg.Connection) -> None:
        if connection is self._joined:
            return
        self._on_closed(self._joined)
        if self._db.direct.pooled:
            raise ConfigurationError(
                f"{self._db.direct.place} is a connection pooler in transaction mode, where locks and LISTEN "
                "fail silently. A worker needs one connection that is direct, or pooled in session mode: "
                "pass direct_dsn= or set QUEUETY_DIRECT_DSN"
            )
        sent_at, (queues, concurrency) = monotonic(), self._profile
        profile = socket.gethostname(), os.getpid(), queues, list(registry), concurrency
        ((id, channel, self.lock_allowance),) = await connection.fetch(self._db.sql["join_workers"], self.id, *profile)
        replaced, self.id = self.id not in (None, id), id
        if replaced:
            self._listener.on_replaced()
        await connection.add_listener(channel, self._on_notification)
        connection.add_termination_listener(self._on_closed)
        self._joined, self.trusted_until = connection, sent_at + TRUST_AFTER_BEAT
        if self._lost_at is not None:
            # Others may still be waiting on an attempt to connect that began during the outage.
            self._patient_until = sent_at + min(sent_at - self._lost_at, CONNECT_TIMEOUT)
        self._listener.on_joined()

    async def beat(self, running: int, locks: object) -> list[tuple[int, datetime]]:
        """Say that this worker is alive. Returns the others that have looked dead for long enough.

        That time counts only while this session stayed up: after an outage, every worker looks dead.
        """
        try:
            return await self._beat(running, locks)
        except DatabaseError as error:
            # If an upgrade went ahead while this worker was out of touch, the functions that it calls are gone.
            if error.sqlstate is not None:
                with self._reporting_if_outdated():
                    await self.check_release()
            raise

    @contextmanager
    def _reporting_if_outdated(self) -> Iterator[None]:
        try:
            yield
        except OutdatedRelease as error:
            self._listener.on_outdated(error)

    async def _beat(self, running: int, locks: object) -> list[tuple[int, datetime]]:
        if not self.is_connected:
            await self.connect()
        joined, missing, self._missing = self._joined, self._missing, {}
        names = list(registry) if len(registry) != self._published else None
        sent_at = monotonic()
        rows = await self.fetch("heartbeat", self.id, running, msgspec.json.encode(locks).decode(), names, SILENCE)
        if not rows:
            self.trusted_until = 0
            self.drop()
            return []
        self._published = len(names) if names else self._published
        if self._joined is not joined or not self.is_connected:
            return []
        ((ids, last_seen, server_time, self.lock_allowance, versions),) = rows
        with self._reporting_if_outdated():
            check_compatibility(self._db.sql.schema, *versions)
        self.renewed_at = sent_at
        self.extend(sent_at)
        if self._server_time is not None and server_time < self._server_time:
            self._listener.on_clock_stepped_back()
        self._server_time = server_time
        now = max(monotonic(), self._patient_until)
        self._missing = {worker: missing.get(worker, now) for worker in zip(ids, last_seen, strict=True)}
        return [worker for worker, since in self._missing.items() if sent_at - since >= GRACE - 0.1]

    def drop(self) -> None:
        self._connection.close()
        self._on_closed(self._joined)

    def close(self) -> None:
        self._joined = None
        self._connection.close()

    def _on_closed(self, connection: object) -> None:
        if connection is self._joined is not None:
            self._joined, self._missing, self._lost_at = None, {}, monotonic()
            self.trusted_until = min(self.trusted_until, monotonic() + TRUST_AFTER_LOSS)
            self._listener.on_lost()

    def _on_notification(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        self._listener.on_message(read_message(str(payload)))
