"""The advisory locks that jobs hold on the worker's session."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..core.checks import printable
from ..core.errors import DatabaseError, Defer
from ..core.gates import Gate, Slot, hash64
from ..postgres.batching import Batcher
from .desk import Ask, hand_over, send_back
from .outcome import Return
from .session import Session

if TYPE_CHECKING:
    from .run import Run

# The server's lock table is shared with every other client, and is full at about 15,000.
MAX_LOCKS = 1024


class AdvisoryLocks:
    """PostgreSQL grants a session any lock that it already has, so holders are tracked here too."""

    def __init__(self, session: Session, schema: str) -> None:
        self._session = session
        self._salt = hash64(schema)
        self._new_future = asyncio.get_running_loop().create_future
        self._held: dict[int, tuple[Run, Slot]] = {}
        self._asks: list[Ask] = []
        self._unlocks: list[int] = []
        self._afterwards: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.batcher = Batcher(self._flush)

    def take(self, run: Run, gate: Gate) -> asyncio.Future[Slot]:
        future = self._new_future()
        if run.locks and any(lock and lock.gate.id == gate.id for lock in run.locks):
            future.set_result(Slot(gate, lambda *_: None))
        else:
            self._asks.append((run, gate, future))
            self.batcher.wake()
        return future

    def when_released(self, callback: Callable[..., None], *args: Any) -> None:
        """Call back once the server has freed every lock that has been released so far.

        A lost session may live on in the server, with its locks, until the next one has joined and ended it.
        """
        self._afterwards.append((callback, args))
        self.batcher.wake()

    def describe(self) -> list[tuple[str, str, int]]:
        return [(printable(s.gate.kind, 100), printable(s.gate.key, 300), run.id) for run, s in self._held.values()]

    def lost(self) -> None:
        held, self._held, self._unlocks = self._held, {}, []
        for run, _ in held.values():
            run.interrupt(Return("the connection that held its lock was lost"))

    def _release(self, slot: Slot, _count: bool, _success: bool) -> None:
        id = slot.gate.id
        if id in self._held and self._held[id][1] is slot:
            del self._held[id]
            self._unlocks.append(id ^ self._salt)
            self.batcher.wake()

    async def _flush(self) -> None:
        asks, unlocks, afterwards = self._asks, self._unlocks, self._afterwards
        self._asks, self._unlocks, self._afterwards = [], [], []
        wanted: dict[int, Ask] = {}
        for ask in asks:
            run, gate, future = ask
            if future.done():
                continue
            if gate.id in self._held:
                future.set_result(Slot(gate, taken=True))
            elif gate.id in wanted:
                # Its twin may yet be cancelled, or the database fail. It is answered in the next round.
                self._asks.append(ask)
                self.batcher.wake()
            elif len(self._held) + len(wanted) >= MAX_LOCKS:
                future.set_exception(Defer(1, f"its worker already holds {MAX_LOCKS:,} advisory locks"))
            else:
                wanted[gate.id] = ask
                # The server may grant it to a run that never hears so, whose outcome must wait all the same.
                run.asked_for_lock = True
        if wanted or unlocks:
            await self._swap(unlocks, wanted)
        if not self._session.is_connected:
            self._afterwards += afterwards
            return
        for callback, args in afterwards:
            callback(*args)

    async def _swap(self, unlocks: list[int], wanted: dict[int, Ask]) -> None:
        granted = None
        if self._session.is_connected:
            try:
                ((granted,),) = await self._session.fetch("swap_locks", unlocks, [id ^ self._salt for id in wanted])
            except DatabaseError:
                self._session.drop()  # Nothing else tells which locks a half-done statement left held.
        if granted is None or not self._session.is_connected:
            send_back(wanted.values(), "its lock could not be checked")
            return
        for (run, gate, future), is_ours in zip(wanted.values(), granted, strict=True):
            if is_ours:
                slot = Slot(gate, self._release)
                self._held[gate.id] = run, slot
                run.locks = (*filter(None, run.locks), slot) if run.locks else (slot,)
                hand_over(run, future, slot)
            elif not future.done():
                future.set_result(Slot(gate, taken=True))
