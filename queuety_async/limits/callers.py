"""The limits for callers outside any job's layers: their one connection, their lease, and their waiting in line."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec

from ..core.errors import ConfigurationError, DatabaseError, QueuetyError
from ..core.gates import Gate, hash64
from ..core.service import Alarm, Backoff
from ..postgres.batching import Batcher
from ..postgres.database import Database
from ..postgres.watchdog import Watchdog
from .limiter import Batch, Limiter, Prepaid
from .wire import LimitsArguments, Parking

# Others free a caller's slots once it has been silent for LEASE seconds. It stops its own lock holders sooner.
LEASE = 5.0
TRUST_FOR = 4.0
RENEW_EVERY = 1.0
STAND_IN_FOR = 300
MAINTAIN_EVERY = 60
# A pooler passes on no notifications, so a caller that waits asks again: soon at first, and then less often.
FIRST_POLL, LONGEST_POLL = 0.005, 0.1


class _Arguments(LimitsArguments, kw_only=True):
    caller: int
    former: list[int]


class Callers:
    """It connects on first use, and sends nothing while no caller holds or awaits a slot."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._connection = db.connection()
        self._batcher = Batcher(self._flush)
        self._alarm = Alarm(self._tick)
        self._backoff = Backoff("reaching the limits")
        self._watchdog: Watchdog | None = None
        self._waiters: dict[int, tuple[Parking, asyncio.Future[Prepaid]]] = {}
        self._parked: set[int] = set()
        self._former: list[int] = []
        self._poll_after = FIRST_POLL
        self._renewed_at = self._trusted_until = self._reaped_at = 0.0
        self._maintained_at = monotonic()
        self._is_closed = False
        self.id = _new_id()
        self.limiter = Limiter(self._batcher.wake)
        self.lock_holders: dict[object, asyncio.Timeout] = {}
        """The blocks that hold locks, each with the timeout that stops it if the lease is in doubt."""

    @property
    def is_trusted(self) -> bool:
        return monotonic() < self._trusted_until

    @property
    def renewed_at(self) -> float:
        return self._renewed_at if self.lock_holders else monotonic()

    def extend(self, sent_at: float) -> None:
        self._trusted_until = max(self._trusted_until, sent_at + TRUST_FOR)

    def watch_lock(self, holder: object, timeout: asyncio.Timeout) -> None:
        self.lock_holders[holder] = timeout
        self._watchdog = self._watchdog or Watchdog(self._db, "renew_caller", self, lambda: monotonic() + STAND_IN_FOR)

    async def wait_in_line(self, parking: Parking) -> Prepaid:
        """Return the room that the line is granted. Whatever is granted to a caller that has gone is given back."""
        future: asyncio.Future[Prepaid] = asyncio.get_running_loop().create_future()
        self._waiters[parking.id] = parking, future
        self._poll_after = FIRST_POLL
        self._batcher.wake()
        try:
            return await future
        except asyncio.CancelledError:
            if future.done() and not future.cancelled() and future.exception() is None:
                self.limiter.give_back(future.result())
            raise
        finally:
            del self._waiters[parking.id]
            if parking.id in self._parked:
                self._parked.remove(parking.id)
                self.limiter.errands.withdrawn.append(parking.id)

    async def is_advisory_lock_free(self, gate: Gate) -> bool:
        ((is_free,),) = await self._db.fetch("probe_advisory_lock", gate.id ^ hash64(self._db.sql.schema))
        return bool(is_free)

    async def close(self) -> None:
        self._is_closed = True
        self._fail_waiters(ConfigurationError("the app was closed while this caller waited at a limit"))
        with suppress(TimeoutError, QueuetyError):
            async with asyncio.timeout(2):
                await self._batcher.idle()
                if self._renewed_at:
                    await self._db.fetch("forget_callers", [self.id, *self._former])
        await self._batcher.stop()
        self._alarm.clear()
        self._connection.close()
        if self._watchdog is not None:
            self._watchdog.stop()

    def _tick(self) -> None:
        if not self.is_trusted:
            for timeout in self.lock_holders.values():
                if timeout.when() is None:
                    timeout.reschedule(0)
        if self._waiters or self.limiter.accounts.levels:
            self.limiter.errands.sweep = self.limiter.errands.collect = True
            self._alarm.set(RENEW_EVERY / 2)

    async def _flush(self) -> None:
        parkings = [parking for id, (parking, _) in self._waiters.items() if id not in self._parked]
        if not (parkings or self.limiter.has_news):
            return
        self._parked.update(parking.id for parking in parkings)
        batch = self.limiter.collect(parkings)
        try:
            row = await self._send(batch)
        except Exception as error:
            await self._recover(batch, error)
            return
        self._backoff.succeeded()
        self._former, self._renewed_at = [], batch.sent_at
        # The server only renews a lease that is over half a second old.
        self.extend(batch.sent_at - 0.5)
        self._hand_out(self.limiter.answer(batch, row))
        self._plan_next(row["wake_in"])
        await self._maintain(is_waiting=bool(self._waiters) or any(row["refusals"] or ()))

    async def _send(self, batch: Batch) -> Any:
        if self._renewed_at and not self.is_trusted and (self._parked or self.limiter.accounts.levels):
            self._start_afresh()
            self._parked.update(parking.id for parking in batch.errands.parkings)
        arguments = _Arguments(*msgspec.structs.astuple(batch.arguments), caller=self.id, former=self._former)
        return await self._connection.call("call_limits", arguments)

    def _start_afresh(self) -> None:
        """Take a new id, since it is not known what the server has under the old one."""
        self._former, self.id = [*self._former, self.id], _new_id()
        self._parked.clear()
        self.limiter.accounts.report_levels(())
        self._batcher.wake()

    async def _recover(self, batch: Batch, error: Exception) -> None:
        """A database error is never permission: every caller that is asking or waiting gets it."""
        failure = error if isinstance(error, QueuetyError) else DatabaseError(f"the limits failed: {error!r}")
        self.limiter.fail(batch, lambda: failure)
        self._fail_waiters(failure)
        if getattr(error, "may_have_committed", True):
            self._start_afresh()
        if self._is_closed:
            raise asyncio.CancelledError
        await self._backoff.failed(error)

    def _fail_waiters(self, error: Exception) -> None:
        for _, future in self._waiters.values():
            if not future.done():
                future.set_exception(error)

    def _hand_out(self, granted: dict[int, Prepaid]) -> None:
        for line, prepaid in granted.items():
            self._parked.discard(line)
            self._poll_after = FIRST_POLL
            if line in self._waiters and not self._waiters[line][1].done():
                self._waiters[line][1].set_result(prepaid)
            else:
                self.limiter.give_back(prepaid)

    def _plan_next(self, wake_in: float | None) -> None:
        if self._waiters:
            self._alarm.set(min(self._poll_after, self._poll_after if wake_in is None else wake_in))
            self._poll_after = min(self._poll_after * 1.25, LONGEST_POLL)
        elif self.limiter.accounts.levels:
            self._alarm.set(RENEW_EVERY / 2)

    async def _maintain(self, *, is_waiting: bool) -> None:
        """There may be no worker to free a dead caller's slots, or to delete the rows of idle keys."""
        now = monotonic()
        with suppress(DatabaseError):
            if is_waiting and now > self._reaped_at + RENEW_EVERY:
                self._reaped_at = now
                await self._connection.fetch("forget_dead_holders", LEASE)
            elif now > self._maintained_at + MAINTAIN_EVERY:
                ((has_more,),) = await self._connection.fetch("maintain_gates")
                self._maintained_at = now - (MAINTAIN_EVERY - 0.1 if has_more else 0)


def _new_id() -> int:
    return -1 - secrets.randbits(62)
