"""The advisory locks that jobs hold on the worker's session."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol

from ..core.errors import DatabaseError, Defer, Return
from ..core.gates import Gate, Slot, hash64
from ..postgres.arrays import array_text
from ..postgres.batching import Batcher
from .session import Session

MAX_LOCKS = 1024


class LockHolder(Protocol):
    locks: tuple[Slot, ...]
    asked_for_lock: bool
    is_over: bool
    completing: bool

    def interrupt(self, cause: Exception) -> None: ...


_Request = tuple[LockHolder, Gate, asyncio.Future[Slot]]


class AdvisoryLocks:
    """PostgreSQL grants a session any lock that it already has, so holders are tracked here too."""

    def __init__(self, session: Session, schema: str) -> None:
        self._session = session
        self._salt = hash64(schema)
        self._new_future = asyncio.get_running_loop().create_future
        self._held: dict[int, tuple[LockHolder, Slot]] = {}
        self._requests: list[_Request] = []
        self._unlocks: list[int] = []
        self._afterwards: list[Callable[[], None]] = []
        self.batcher = Batcher(self._flush)

    def take(self, holder: LockHolder, gate: Gate) -> asyncio.Future[Slot]:
        future = self._new_future()
        if holder.locks and any(lock and lock.gate.id == gate.id for lock in holder.locks):
            future.set_result(Slot(gate, self))  # It is not the slot on record, so releasing it frees nothing.
        else:
            self._requests.append((holder, gate, future))
            self.batcher.wake()
        return future

    def release(self, slot: Slot, count: int, success: bool) -> None:
        """The work of `Slot.release`."""
        id = slot.gate.id
        if id in self._held and self._held[id][1] is slot:
            del self._held[id]
            self._unlocks.append(id)
            self.batcher.wake()

    def when_released(self, callback: Callable[[], None]) -> None:
        """Call back once the server has freed every lock that has been released so far.

        A lost session may live on in the server, with its locks, until the next one has joined and ended it.
        """
        self._afterwards.append(callback)
        self.batcher.wake()

    def lost(self) -> None:
        held, self._held, self._unlocks = self._held, {}, []
        for holder, _ in held.values():
            holder.interrupt(Return("the connection that held its lock was lost"))

    async def _flush(self) -> None:
        requests, unlocks, afterwards = self._requests, self._unlocks, self._afterwards
        self._requests, self._unlocks, self._afterwards = [], [], []
        wanted = self._answer_locally(requests)
        if wanted or unlocks:
            await self._swap(unlocks, wanted)
        if not self._session.is_connected:
            self._afterwards += afterwards
            return
        for callback in afterwards:
            callback()

    def _answer_locally(self, requests: list[_Request]) -> dict[int, _Request]:
        """Returns the requests that only the server can answer, by gate."""
        wanted: dict[int, _Request] = {}
        most = min(self._session.lock_allowance, MAX_LOCKS)
        for request in requests:
            holder, gate, future = request
            if future.done():
                continue
            if gate.id in self._held:
                future.set_result(Slot(gate, taken=not self._held[gate.id][0].completing))
            elif gate.id in wanted:
                # Its twin may yet be cancelled, or the database fail. It is answered in the next round.
                self._requests.append(request)
                self.batcher.wake()
            elif len(self._held) + len(wanted) >= most:
                future.set_exception(Defer(1, f"its worker already holds {most:,} advisory locks"))
            else:
                wanted[gate.id] = request
                # The server may grant it to a run that never hears so, whose outcome must wait all the same.
                holder.asked_for_lock = True
        return wanted

    async def _swap(self, unlocks: list[int], wanted: dict[int, _Request]) -> None:
        answers = None
        if self._session.is_connected:
            try:
                gates = array_text(unlocks), array_text(list(wanted))
                ((answers,),) = await self._session.fetch("swap_locks", *gates, self._salt)
            except DatabaseError:
                self._session.drop()  # Nothing else tells which locks a half-done statement left held.
        if answers is None or not self._session.is_connected:
            answers = [None] * len(wanted)
        for (holder, gate, future), answer in zip(wanted.values(), answers, strict=True):
            slot = Slot(gate, self if answer == "granted" else None, taken=answer == "taken")
            if slot:
                self._held[gate.id] = holder, slot
                holder.locks = (*filter(None, holder.locks), slot) if holder.locks else (slot,)
            if future.done() or holder.is_over:
                slot.release()
            if future.done():
                continue
            if answer is None:
                future.set_exception(Return("its lock could not be checked"))
            else:
                future.set_result(slot)
