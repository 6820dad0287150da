"""Looks for work that no notification has told of: as a worker starts, and each second in case one was lost."""

from __future__ import annotations

from time import monotonic

from ..core.job import registry
from ..core.service import Service
from ..postgres.connection import Connection
from .exchange import Exchange
from .session import Session
from .wire import read_heads, read_offer

POLL_EVERY = 1.0
# A lane may begin with a backlog of classes that this worker lacks. Most polls look past only this many of those,
# since jobs behind them are announced. One pass in every READ_DEEPLY_EVERY seconds looks past them all.
DEPTH = 500
READ_DEEPLY_EVERY = 300


class Poller:
    """Each poll reads one page of lanes, and goes on from there the next time."""

    def __init__(self, connection: Connection, session: Session, queues: list[str] | None, exchange: Exchange) -> None:
        self._connection = connection
        self._session = session
        self._queues = queues
        self._exchange = exchange
        self._last_lane: str | None = None
        self._restart = self._is_reading_all = False
        self._depth: int | None = None
        self._read_deeply_at = 0.0
        self.service = Service("looking for jobs", self._poll)

    def read_all(self) -> None:
        """Read every lane now, or after the pass that is doing so, which must reach the last lane too."""
        self._restart = True
        self.service.wake()

    async def _poll(self) -> float:
        if self._restart and not self._is_reading_all:
            self._last_lane, self._restart, self._is_reading_all = None, False, True
        if self._last_lane is None:
            self._depth = DEPTH
            if self._is_reading_all or monotonic() >= self._read_deeply_at:
                self._depth, self._read_deeply_at = None, monotonic() + READ_DEEPLY_EVERY
        claimer = self._exchange.claimer
        arguments = self._session.id, list(registry), self._queues, self._depth, self._last_lane
        (found,) = await self._connection.fetch("poll", *arguments)
        self._last_lane = found["last_lane"]
        if self._is_reading_all and self._last_lane is None:
            self._is_reading_all, claimer.has_polled = False, True
        claimer.has_suspects = found["has_suspects"]
        claimer.note_heads(read_heads(found["heads"] or "[]"), found["heads_at"], are_news=False)
        if found["offer"]:
            claimer.note_offer(*read_offer(found["offer"]))
        self._exchange.sweep_in(found["wake_in"])
        if self._is_reading_all or self._restart:
            return 0
        # Behind an old snapshot the start of each lane is all dead rows, and polling must not take over.
        return min(max(POLL_EVERY, 20 * float(found["seconds"])), 30)
