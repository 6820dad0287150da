"""Commits rows, sharing statements among callers."""

from __future__ import annotations

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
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
from ..postgres.deadlines import Deadline, responsive_timeout
from .announcer import Announcer
from .rows import Columns, Options, Row

T = TypeVar("T")

Stored = tuple[int, bool]  # the job's id, and whether this dispatch created it
_Item = tuple[Row, asyncio.Future[Stored | None], float]  # and when it was added

CHUNK_ROWS = 5000
CHUNK_BYTES = 2_000_000
RECONNECT_FOR = 2.0
DEADLINE = 30
SHORT_WAIT = "100ms"


class Dispatcher:
    """Stores rows. Single dispatches from many tasks share statements."""

    def __init__(self, db: Database, announcer: Announcer) -> None:
        self._db = db
        self._announcer = announcer
        # Unique dispatches are batched apart from the rest, since one may have to wait for an open transaction.
        self._plain = _SharedStatement(self, patience=None)
        self._unique = _SharedStatement(self, patience=SHORT_WAIT)
        self._turns: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()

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
        overdue = asyncio.Event()
        deadline = Deadline(overdue.set)
        deadline.start(QUERY_TIMEOUT)
        try:
            async with self._turns.setdefault(row.settings.unique_key, asyncio.Lock()):
                while not overdue.is_set():
                    try:
                        return (await self.send([row], SHORT_WAIT))[0]
                    except DispatchError as error:
                        if error.sqlstate != asyncpg.LockNotAvailableError.sqlstate:
                            raise
        finally:
            deadline.stop()
        raise DispatchError(
            f"the job was not stored: a transaction that used the same unique key stayed open for {QUERY_TIMEOUT:g} s"
        )

    async def store(self, rows: Sequence[Row], options: Options) -> list[Stored]:
        """Store all of the rows or none."""
        if options.connection is not None:
            # It is one statement, however large, since the caller's connection may be in autocommit.
            return await self._insert(options.connection, rows, in_outbox=True)
        return await self.send(rows)

    async def send(self, rows: Sequence[Row], patience: str | None = None) -> list[Stored]:
        """Commit rows on a connection of the app's. A unique key that is in use is waited for up to `patience`."""
        if len(rows) == 1 or len(chunks := list(_chunks(rows))) == 1:
            return await self.commit(lambda connection: self._insert(connection, rows, False, patience))

        async def all_or_nothing(connection: asyncpg.Connection) -> list[Stored]:
            # The ROLLBACK of connection.transaction() could hang, so on an error the connection is dropped instead.
            # The transaction is long, so like a caller's it uses the outbox, and holds no order key's lock.
            await connection.execute("BEGIN")
            stored = [one for chunk in chunks for one in await self._insert(connection, chunk, True, patience)]
            await connection.execute("COMMIT")
            return stored

        return await self.commit(all_or_nothing, QUERY_TIMEOUT + 2 * len(chunks))

    async def _insert(
        self, connection: Any, rows: Sequence[Row], in_outbox: bool, patience: str | None = None
    ) -> list[Stored]:
        first, sql = rows[0], self._db.sql
        if len(rows) == 1 and first.is_plain:
            id, transaction = await callers.fetch_row(connection, sql["enqueue_one"], *first.arguments, in_outbox)
            ids, created = [id], None
        else:
            is_unique = first.settings.unique_key is not None
            ids, created, transaction = await callers.fetch_row(
                connection, sql["enqueue"], *Columns.of(rows), is_unique, in_outbox, patience
            )
        self._announcer.follow(transaction)
        return list(zip(ids, created or [True] * len(ids), strict=True))

    async def commit(self, work: Callable[[asyncpg.Connection], Awaitable[T]], timeout: float | None = None) -> T:
        """Tries again only while it is certain that nothing was stored. Raises `DispatchError`."""
        give_up_at = monotonic() + RECONNECT_FOR
        while True:
            try:
                return await self._db.run(work, timeout)
            except DatabaseError as error:
                never_sent = error.sqlstate is None and not error.may_have_committed
                if not never_sent or monotonic() > give_up_at:
                    raise _dispatch_error(error, error.may_have_committed) from error
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        await self._plain.batcher.idle()
        await self._unique.batcher.idle()


class _SharedStatement:
    """A future's result is None if its batch was refused, and its row should be tried alone."""

    def __init__(self, dispatcher: Dispatcher, patience: str | None) -> None:
        self._dispatcher = dispatcher
        self._patience = patience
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
                size += len(row.payload)
        if self._gathered:
            self.batcher.wake()
        if not batch:
            return
        results: Sequence[Stored | None] = [None] * len(batch)
        try:
            # A send is over in 26 s at worst, so only a batch that has waited needs a timer to keep to DEADLINE.
            waited = monotonic() - batch[0][2]
            async with responsive_timeout(max(DEADLINE - 1 - waited, 1)) if waited > 3 else nullcontext():
                results = await self._dispatcher.send([row for row, _, _ in batch], self._patience)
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
        sizes = list(accumulate([len(row.payload) for row in rows[start : start + CHUNK_ROWS]]))
        count = bisect_left(sizes, CHUNK_BYTES, hi=len(sizes) - 1) + 1
        yield rows[start : start + count]
        start += count
