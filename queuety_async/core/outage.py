"""`Outage`: lets everything that fails for want of one database share one warning."""

from __future__ import annotations

from time import monotonic

from .logs import get_logger

log = get_logger("queuety_async")

REMIND_EVERY = 60


class Outage:
    """Each address of a database has one, which the errors of its connections point to."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._warned_at: float | None = None

    def claim_warning(self) -> bool:
        """Whether the caller is the one to warn: the first in an outage is, and then one each minute."""
        if self._warned_at is not None and monotonic() - self._warned_at < REMIND_EVERY:
            return False
        self._warned_at = monotonic()
        return True

    def end(self) -> None:
        """A connection has been opened."""
        if self._warned_at is not None:
            self._warned_at = None
            log.info("connected to PostgreSQL at %s again", self._place)
