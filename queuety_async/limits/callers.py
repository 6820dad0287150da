"""The limits for callers outside any job's layers: their one connection, and their waiting in line."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Protocol

import msgspec

from ..core.errors import ConfigurationError, DatabaseError, QueuetyError
from ..core.gates import Gate, hash64
from ..core.service import Alarm, Backoff
from ..postgres.batching import Batcher
from ..postgres.database import Database
from .lease import LEASE, RENEW_EVERY, Lease
from .limiter import Batch, Limiter, Prepaid
from .requests import Need
from .wire import LimitsArguments, Parking

REAP_EVERY = 1
MAINTAIN_EVERY = 60
CLOSE_TIMEOUT = 2
# A pooler passes on no notifications, so a caller that waits asks again: soon at first, and then less often.
FIRST_POLL, LONGEST_POLL = 0.005, 0.1
CLOSED = "the app was closed before this caller got past its guards"


class LockHolder(Protocol):
    """A block that holds a lock, or a slot at a concurrency limit."""

    def stop(self) -> None:
        """Its slots may have gone to others."""


class _Arguments(LimitsArguments, kw_only=True):
    caller: int
    generation: int


class _Limiter(Limiter):
    def crowded_gate(self, needs: Sequence[Need]) -> None:
        """A caller always asks, since one with no time to wait must get room that has just come free."""


class Callers:
    """It connects on first use, and sends nothing while no caller holds or awaits a slot."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._connection = db.connection()
        self._lease = Lease(db, lambda: self._is_busy or not self._batcher.is_idle)
        self._batcher = Batcher(self._flush)
        self._alarm = Alarm(self._tick)
        self._backoff = Backoff("reaching the limits")
        self._waiters: dict[int, tuple[Parking, asyncio.Future[Prepaid]]] = {}
        self._to_park: dict[int, Parking] = {}
        self._poll_after = FIRST_POLL
        self._reaped_at = 0.0
        self._maintained_at = monotonic()
        self.is_closed = False
        self.limiter: Limiter = _Limiter(self._batcher.wake)
        self.lock_holders: set[LockHolder] = set()
        self.waiting_jobs: dict[int, int] = {}
        """For each line in which a block of a running job waits, the id of that job."""

    @property
    def is_trusted(self) -> bool:
        """Whether nobody can yet have taken this process for dead, and freed its slots."""
        return self._lease.is_trusted

    @property
    def _is_busy(self) -> bool:
        return bool(self._waiters or self.lock_holders or self.limiter.accounts.levels)

    async def wait_in_line(self, parking: Parking, job: int | None) -> Prepaid:
        """Return the room that the line is granted. Whatever is granted to a caller that has gone is given back."""
        if self.is_closed:
            raise ConfigurationError(CLOSED)
        future: asyncio.Future[Prepaid] = asyncio.get_running_loop().create_future()
        self._waiters[parking.id] = parking, future
        self._to_park[parking.id] = parking
        if job is not None:
            self.waiting_jobs[parking.id] = job
        self._poll_after = FIRST_POLL
        self._batcher.wake()
        try:
            return await future
        except BaseException:
            if future.done() and not future.cancelled() and future.exception() is None:
                self.limiter.give_back(future.result())
            else:
                self.limiter.errands.withdrawn.append(parking.id)
            raise
        finally:
            del self._waiters[parking.id]
            self._to_park.pop(parking.id, None)
            self.waiting_jobs.pop(parking.id, None)

    async def is_advisory_lock_free(self, gate: Gate) -> bool:
        ((is_free,),) = await self._db.fetch("probe_advisory_lock", gate.id ^ hash64(self._db.sql.schema))
        return bool(is_free)

    async def close(self) -> None:
        """Report what is left, and end the lease. If the database does not answer, the lease runs out by itself."""
        self.is_closed = True
        self._fail_waiters(ConfigurationError(CLOSED))
        self._stop_lock_holders()
        self.limiter.advances.close()
        try:
            with suppress(TimeoutError, QueuetyError):
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    await self._batcher.idle()
                    if self._lease.was_used and not self.lock_holders:
                        await self._db.fetch("forget_callers", [self._lease.id])
        finally:
            await self._batcher.stop()
            self.limiter.fail(self.limiter.collect(), lambda: ConfigurationError(CLOSED))
            self._alarm.clear()
            self._connection.close()
            self._lease.end()

    def _tick(self) -> None:
        if not self.is_trusted:
            self._stop_lock_holders()
        if self._is_busy:
            # Even with no errand, the statement renews the lease.
            self.limiter.errands.sweep = self.limiter.errands.collect = bool(self._waiters)
            self._alarm.set(RENEW_EVERY)

    def _stop_lock_holders(self) -> None:
        for holder in self.lock_holders:
            holder.stop()

    async def _flush(self) -> None:
        if not (self._to_park or self.limiter.has_news):
            return
        parkings, self._to_park = self._to_park, {}
        batch, lease = self.limiter.collect(parkings.values()), self._lease
        arguments = _Arguments(*msgspec.structs.astuple(batch.arguments), caller=lease.id, generation=lease.generation)
        lease.begin()
        try:
            row = await self._connection.call("call_limits", arguments)
        except asyncio.CancelledError:
            self.limiter.fail(batch, lambda: ConfigurationError(CLOSED))
            raise
        except Exception as error:
            await self._recover(batch, error)
            return
        self._backoff.succeeded()
        lease.renewed(batch.sent_at)
        if row["lease_is_new"]:
            self._stop_lock_holders()
        self._hand_out(self.limiter.answer(batch, row))
        if row["lease_is_new"] and (self._waiters or self.lock_holders):
            self._say_all_again()
        self._plan_next(row["wake_in"])
        await self._maintain(is_waiting=bool(self._waiters) or any(row["refusals"] or ()))

    def _say_all_again(self) -> None:
        """The server may have lost track of this process. A line that it still has keeps its turn."""
        self._to_park = {id: parking for id, (parking, future) in self._waiters.items() if not future.done()}
        self.limiter.accounts.report_levels(())
        self._batcher.wake()

    async def _recover(self, batch: Batch, error: Exception) -> None:
        """A database error is never permission. Newcomers get it at once, and those in line once the lease is lost."""
        failure = error if isinstance(error, QueuetyError) else DatabaseError(f"the limits failed: {error!r}")
        self.limiter.fail(batch, lambda: copy.copy(failure))
        if not self.is_trusted:
            self._fail_waiters(failure)
        self._lease.generation += 1
        # The next statement gives back whatever this one was granted, so there must be one even if nobody is left.
        self.limiter.errands.collect = True
        self._say_all_again()
        if self.is_closed:
            raise asyncio.CancelledError
        await self._backoff.failed(error)

    def _fail_waiters(self, error: Exception) -> None:
        for _, future in self._waiters.values():
            if not future.done():
                future.set_exception(copy.copy(error))

    def _hand_out(self, granted: dict[int, Prepaid]) -> None:
        for line, prepaid in granted.items():
            self._poll_after = FIRST_POLL
            self._to_park.pop(line, None)
            if line in self._waiters and not self._waiters[line][1].done():
                self._waiters[line][1].set_result(prepaid)
            else:
                self.limiter.give_back(prepaid)

    def _plan_next(self, wake_in: float | None) -> None:
        if self._waiters:
            self._alarm.set(self._poll_after if wake_in is None else min(self._poll_after, wake_in))
            self._poll_after = min(self._poll_after * 1.25, LONGEST_POLL)
        else:
            self._alarm.set(RENEW_EVERY)

    async def _maintain(self, *, is_waiting: bool) -> None:
        """There may be no worker to free a dead caller's slots, or to delete the rows of idle keys."""
        now = monotonic()
        with suppress(QueuetyError):
            if is_waiting and now > self._reaped_at + REAP_EVERY:
                self._reaped_at = now
                await self._connection.fetch("forget_dead_holders", LEASE)
            elif now > self._maintained_at + MAINTAIN_EVERY:
                self._maintained_at = now
                ((has_more,),) = await self._connection.fetch("maintain_gates")
                if has_more:
                    self._maintained_at -= MAINTAIN_EVERY - 0.1
