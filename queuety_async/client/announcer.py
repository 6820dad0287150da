"""Tells the workers of what was done in callers' transactions, once those have committed."""

from __future__ import annotations

from time import monotonic

from ..core.errors import QueuetyError
from ..core.logs import get_logger
from ..core.service import Alarm
from ..postgres.batching import Batcher
from ..postgres.database import Database

log = get_logger("queuety_async")

FIRST_LOOK = 0.002
LONGEST_PAUSE = 0.02
FOLLOW_FOR = 60


class Announcer:
    """Nothing depends on it but speed: every worker also delivers the outbox, once a second."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._open: dict[str, float] = {}
        self._batcher = Batcher(self._look)
        self._alarm = Alarm(self._batcher.wake)

    def follow(self, transaction: str | None) -> None:
        """`transaction` is an id that the server gave, or None if nothing was written."""
        if transaction is not None:
            self._open.setdefault(transaction, monotonic())
            # Under load, each look covers many transactions.
            self._alarm.set(FIRST_LOOK if len(self._open) == 1 else LONGEST_PAUSE / 2)

    async def _look(self) -> None:
        asked = list(self._open)
        if not asked:
            return
        try:
            ((still_open,),) = await self._db.fetch("follow_transactions", asked)
        except QueuetyError as error:
            log.debug("cannot announce what callers have committed, so the workers will poll for it: %s", error)
            still_open = []
        now, still_open = monotonic(), set(still_open)
        for transaction in asked:
            if transaction not in still_open or now > self._open[transaction] + FOLLOW_FOR:
                del self._open[transaction]
        if self._open:
            self._alarm.set(min(max(now - min(self._open.values()), FIRST_LOOK), LONGEST_PAUSE))

    async def close(self) -> None:
        self._batcher.wake()
        await self._batcher.idle()
        await self._batcher.stop()
        self._alarm.clear()
