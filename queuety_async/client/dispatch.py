"""Commits rows, sharing statements among callers."""

from __future__ import annotations

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import accumulate
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import asyncpg

from ..core.errors import DatabaseError, DispatchError
from ..postgres import callers
from ..postgres.batching import Batcher
from ..postgres.connection import QUERY_TIMEOUT
from ..postgres.database import Database
from .rows import AT, KEY, PAYLOAD, Options, Row

T = TypeVar("T")

Stored = tuple[int, bool]  # the job's id, and whether this dispatch created it
_Item = tuple[Row, asyncio.Future[Stored | None], float]  # and when it was added

CHUNK_ROWS = 5000
CHUNK_BYTES = 2_000_000
RECONNECT_FOR = 2.0
DEADLINE = 30


class Dispatcher:
    """Stores rows. Single dispatches from many tasks share statements."""

    def __init__(self, db: Database) -> None:
        self._db = db
        # Apart, because a unique dispatch may have to wait for someone's open transaction.
        self._plain = _Batcher(self, "enqueue")
        self._unique = _Batcher(self, "enqueue_unique_or_yield")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def store_one(self, row: Row, options: Options) -> Stored:
        if options.connection is None:
            stored = await (self._unique if options.unique else self._plain).add(row)
            if stored is not None:
                return stored
            if options.unique:
                return await self._store_contested(row)
        return (await self.store([row], options))[0]

    async def _store_contested(self, row: Row) -> Stored:
        """Twins take turns and wait in short spells, or a few of them would tie up every connection."""
        give_up_at = monotonic() + QUERY_TIMEOUT
        async with self._turns.setdefault(row[KEY], asyncio.Lock()):
            while monotonic() < give_up_at:
                try:
                    return (await self.send("enqueue_unique_or_yield", [row]))[0]
                except DispatchError as error:
                    if error.sqlstate != "55P03":
                        raise
        raise DispatchError(
            f"the job was not stored: a transaction that used the same unique key stayed open for {QUERY_TIMEOUT:g} s"
        )

    async def store(self, rows: Sequence[Row], options: Options) -> list[Stored]:
        """All or nothing."""
        query = "enqueue_unique" if options.unique else "enqueue"
        if options.connection is not None:
            # One statement, however large, since the caller's connection may be in autocommit.
            return await self._insert(options.connection, query, rows)
        return await self.send(query, rows)

    async def send(self, query: str, rows: Sequence[Row]) -> list[Stored]:
        if len(rows) == 1 or len(chunks := list(_chunks(rows))) == 1:
            return await self.commit(lambda connection: self._insert(connection, query, rows))

        async def all_or_nothing(connection: asyncpg.Connection) -> list[Stored]:
            # Not connection.transaction(), whose ROLLBACK could hang; the link drops the connection instead.
            await connection.execute("BEGIN")
            stored = [one for chunk in chunks for one in await self._insert(connection, query, chunk)]
            await connection.execute("COMMIT")
            return stored

        return await self.commit(all_or_nothing, QUERY_TIMEOUT + 2 * len(chunks))

    async def _insert(self, connection: Any, query: str, rows: Sequence[Row]) -> list[Stored]:
        columns = list(map(list, zip(*rows, strict=True)))
        if query == "enqueue" and len(rows) > 1:
            for n, column in enumerate(columns):
                if n != PAYLOAD and column.count(column[0] if n < AT else None) == len(rows):
                    del column[1:]
        ids, created = await callers.fetch_row(connection, self._db.sql[query], *columns)
        return list(zip(ids, created or [True] * len(ids), strict=True))

    async def commit(self, work: Callable[[asyncpg.Connection], Awaitable[T]], timeout: float | None = None) -> T:
        """Tries again only while it is certain that nothing was stored. Raises `DispatchError`."""
        give_up_at = monotonic() + RECONNECT_FOR
        while True:
            try:
                return await self._db.run(work, timeout)
            except DatabaseError as error:
                never_sent = error.sqlstate is None and not error.may_have_committed
                if not (never_sent or error.sqlstate == "40P01") or monotonic() > give_up_at:
                    raise _dispatch_error(error, error.may_have_committed) from error
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        await self._plain.batcher.idle()
        await self._unique.batcher.idle()


class _Batcher:
    """A future's result is None if its batch was refused, and its row should be tried alone."""

    def __init__(self, dispatcher: Dispatcher, query: str) -> None:
        self._dispatcher = dispatcher
        self._query = query
        self._new_future = asyncio.get_running_loop().create_future
        self._gathered: deque[_Item] = deque()
        self.batcher = Batcher(self._flush)

    def add(self, row: Row) -> asyncio.Future[Stored | None]:
        future = self._new_future()
        self._gathered.append((row, future, monotonic()))
        self.batcher.wake()
        return future

    async def _flush(self) -> None:
        batch: list[_Item] = []
        size = 0
        while self._gathered and len(batch) < CHUNK_ROWS and size < CHUNK_BYTES:
            row, future, _ = item = self._gathered.popleft()
            if not future.cancelled():
                batch.append(item)
                size += len(row[PAYLOAD])
        if self._gathered:
            self.batcher.wake()
        if not batch:
            return
        results: Sequence[Stored | None] = [None] * len(batch)
        try:
            # A send is over in 26 s at worst, so only a batch that has waited needs a timer to keep to DEADLINE.
            waited = monotonic() - batch[0][2]
            async with asyncio.timeout(max(DEADLINE - 1 - waited, 0.5) if waited > 3 else None):
                results = await self._dispatcher.send(self._query, [row for row, _, _ in batch])
        except TimeoutError:
            self._fail(batch, DatabaseError(f"PostgreSQL did not answer within {DEADLINE} s"), True)
        except DispatchError as error:
            if error.sqlstate is None:
                self._fail(batch, error.__cause__, error.may_have_committed)
        except BaseException as error:
            self._fail(batch, error, True)
            raise
        for (_, future, _), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)

    def _fail(self, batch: list[_Item], cause: BaseException | None, may_have_committed: bool) -> None:
        """The rows behind the batch fail with it, or each batch of them would wait out a deadline in turn."""
        for items, unsure in (batch, may_have_committed), (self._gathered, False):
            for _, future, _ in items:
                if not future.done():
                    future.set_exception(_dispatch_error(cause, unsure))
        self._gathered.clear()


def _dispatch_error(cause: BaseException | None, may_have_committed: bool) -> DispatchError:
    verdict = "the job may have been stored" if may_have_committed else "the job was not stored"
    return DispatchError(
        f"{verdict}: {cause}",
        may_have_committed=may_have_committed,
        sqlstate=getattr(cause, "sqlstate", None),
    )


def _chunks(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    start = 0
    while start < len(rows):
        sizes = list(accumulate([len(row[PAYLOAD]) for row in rows[start : start + CHUNK_ROWS]]))
        count = bisect_left(sizes, CHUNK_BYTES, hi=len(sizes) - 1) + 1
        yield rows[start : start + count]
        start += count
