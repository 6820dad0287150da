"""Tells any number of waiters when their jobs, chains or batches end, on one connection."""

from __future__ import annotations

import asyncio
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from typing import NamedTuple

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


class Subject(NamedTuple):
    """A kind of thing that can be awaited.

    Notifications under `topic` give a range of ids. `query` takes ids, and returns a row for each that has ended.
    The row's first column is the id.
    """

    topic: str
    query: str


JOBS = Subject("finished", "endings")


class _Waiters:
    """The futures that wait for one subject, and the ids that are to be looked up next."""

    def __init__(self) -> None:
        self.futures: dict[int, set[asyncio.Future[asyncpg.Record]]] = {}
        self.to_check: set[int] = set()
        self._sorted_ids: list[int] = []

    def add(self, id: int, future: asyncio.Future[asyncpg.Record]) -> None:
        if id not in self.futures:
            self.futures[id] = set()
            insort(self._sorted_ids, id)
        self.futures[id].add(future)
        self.to_check.add(id)

    def remove(self, id: int, future: asyncio.Future[asyncpg.Record]) -> None:
        self.futures[id].remove(future)
        if not self.futures[id]:
            del self.futures[id], self._sorted_ids[bisect_left(self._sorted_ids, id)]

    def between(self, low: int, high: int) -> list[int]:
        return self._sorted_ids[bisect_left(self._sorted_ids, low) : bisect_right(self._sorted_ids, high)]

    def resolve(self, row: asyncpg.Record) -> None:
        for future in self.futures.get(row[0], ()):
            if not future.done():
                future.set_result(row)

    def fail_all(self, error: Exception) -> None:
        for futures in self.futures.values():
            for future in futures:
                if not future.done():
                    future.set_exception(error)


class ResultWaiter:
    """A notification gives the range of ids that ended; the awaited ones within it are then looked up."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._connection = db.connection(direct=True)
        self._listens_on: asyncpg.Connection | None = None
        self._waiters: defaultdict[Subject, _Waiters] = defaultdict(_Waiters)
        self._poll: asyncio.TimerHandle | None = None
        self._batcher = Batcher(self._check)
        # Starting to listen waits for any open transaction that has finished a job, so it has a task of its own.
        self._listener = Batcher(self._connect)

    @property
    def _listening(self) -> bool:
        return self._listens_on is not None and not self._listens_on.is_closed()

    async def wait(self, id: int, subject: Subject = JOBS) -> asyncpg.Record:
        """Wait, through any outage, for the row that the subject's query gives once this id has ended."""
        future: asyncio.Future[asyncpg.Record] = asyncio.get_running_loop().create_future()
        waiters = self._waiters[subject]
        waiters.add(id, future)
        self._batcher.wake()
        try:
            return await future
        finally:
            waiters.remove(id, future)

    async def close(self) -> None:
        await asyncio.gather(self._batcher.stop(), self._listener.stop())
        if self._poll is not None:
            self._poll.cancel()
        self._connection.close()
        self._fail_all(ConfigurationError("the app was closed while this result was awaited"))

    def _fail_all(self, error: Exception) -> None:
        for waiters in self._waiters.values():
            waiters.fail_all(error)

    async def _check(self) -> None:
        if not self._listening and not self._db.direct.pooled and self._listener.is_idle:
            self._listener.wake()
        try:
            for subject, waiters in list(self._waiters.items()):
                await self._look_up(subject, waiters)
        except DatabaseError as error:
            log.debug("cannot check on awaited jobs: %s", error)
        except ConfigurationError as error:
            self._fail_all(error)
        if self._poll is None:
            delay = POLL_WHILE_LISTENING if self._listening else POLL_OTHERWISE
            self._poll = asyncio.get_running_loop().call_later(delay, self._check_all)

    async def _look_up(self, subject: Subject, waiters: _Waiters) -> None:
        ids, waiters.to_check = list(waiters.to_check), set()
        for start in range(0, len(ids), BATCH):
            for row in await self._db.fetch(subject.query, ids[start : start + BATCH]):
                waiters.resolve(row)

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
        message = read_message(str(payload))
        for subject, waiters in self._waiters.items():
            if subject.topic == message.topic and (ids := waiters.between(*msgspec.json.decode(message.data))):
                waiters.to_check.update(ids)
                self._batcher.wake()

    def _check_all(self, _connection: object = None) -> None:
        if self._poll is not None:
            self._poll.cancel()
            self._poll = None
        for waiters in self._waiters.values():
            if waiters.futures:
                waiters.to_check.update(waiters.futures)
                self._batcher.wake()
