"""Tells any number of waiters when their jobs end, on one connection."""

from __future__ import annotations

import asyncio
from bisect import bisect_left, bisect_right, insort

import asyncpg
import msgspec

from ..core.errors import ConfigurationError, DatabaseError, QueuetyError
from ..core.logs import get_logger
from ..postgres.batching import Batcher
from ..postgres.database import Database
from ..postgres.messages import read_message

log = get_logger("queuety_async")

POLL_WHILE_LISTENING = 5.0
POLL_OTHERWISE = 0.25
BATCH = 1000


class ResultWaiter:
    """A notification gives the range of ids that ended; the awaited ones within it are then looked up."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._connection = db.connection(direct=True)
        self._listens_on: asyncpg.Connection | None = None
        self._waiters: dict[int, set[asyncio.Future[asyncpg.Record]]] = {}
        self._ids: list[int] = []  # the keys of _waiters, sorted
        self._to_check: set[int] = set()
        self._poll: asyncio.TimerHandle | None = None
        self._batcher = Batcher(self._check)
        # Apart, since starting to listen waits for any open transaction that has finished a job.
        self._listener = Batcher(self._connect)

    @property
    def _listening(self) -> bool:
        return self._listens_on is not None and not self._listens_on.is_closed()

    async def wait(self, id: int) -> asyncpg.Record:
        future: asyncio.Future[asyncpg.Record] = asyncio.get_running_loop().create_future()
        if id not in self._waiters:
            self._waiters[id] = set()
            insort(self._ids, id)
        self._waiters[id].add(future)
        self._to_check.add(id)
        self._batcher.wake()
        try:
            return await future
        finally:
            self._waiters[id].remove(future)
            if not self._waiters[id]:
                del self._waiters[id], self._ids[bisect_left(self._ids, id)]

    async def close(self) -> None:
        await asyncio.gather(self._batcher.stop(), self._listener.stop())
        if self._poll is not None:
            self._poll.cancel()
        self._connection.close()
        self._fail_all(ConfigurationError("the app was closed while this result was awaited"))

    def _fail_all(self, error: Exception) -> None:
        for futures in self._waiters.values():
            for future in futures:
                if not future.done():
                    future.set_exception(error)

    async def _check(self) -> None:
        if not self._listening and not self._db.direct.pooled and self._listener.is_idle:
            self._listener.wake()
        try:
            while self._to_check:
                ids = [self._to_check.pop() for _ in range(min(BATCH, len(self._to_check)))]
                for row in await self._db.fetch("endings", ids):
                    for future in self._waiters.get(row[0], ()):
                        if not future.done():
                            future.set_result(row)
        except DatabaseError as error:
            log.debug("cannot check on awaited jobs: %s", error)
        except ConfigurationError as error:
            self._fail_all(error)
        if self._poll is None:
            delay = POLL_WHILE_LISTENING if self._listening else POLL_OTHERWISE
            self._poll = asyncio.get_running_loop().call_later(delay, self._check_all)

    async def _connect(self) -> None:
        try:
            await self._connection.run(self._listen)
        except QueuetyError as error:
            log.debug("cannot listen for jobs that end, so they are polled for: %s", error)
            self._connection.close()
            await asyncio.sleep(POLL_OTHERWISE)

    async def _listen(self, connection: asyncpg.Connection) -> None:
        if self._db.direct.pooled:
            return self._connection.close()
        channel = await connection.fetchval(self._db.sql["watch_endings"])
        await connection.add_listener(channel, self._notified)
        connection.add_termination_listener(self._check_all)
        self._listens_on = connection
        self._check_all()

    def _notified(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        low, high = msgspec.json.decode(read_message(str(payload)).data)
        if ids := self._ids[bisect_left(self._ids, low) : bisect_right(self._ids, high)]:
            self._to_check.update(ids)
            self._batcher.wake()

    def _check_all(self, _connection: object = None) -> None:
        if self._poll is not None:
            self._poll.cancel()
            self._poll = None
        if self._ids:
            self._to_check.update(self._ids)
            self._batcher.wake()
