"""The lease on which the callers of one process hold their slots."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from time import monotonic

from ..postgres.database import Database
from ..postgres.watchdog import Watchdog

# Others free a caller's slots once it has been silent for LEASE seconds. It trusts them for less, since the server
# skips renewals that are less than RENEW_EVERY apart, and a lapse may take that long again to be noticed.
LEASE = 5.0
RENEW_EVERY = 0.5
TRUST_FOR = 3.5
STAND_IN_FOR = 300


class Lease:
    """Every statement of the callers renews it. While their event loop is blocked, a thread does."""

    def __init__(self, db: Database, is_needed: Callable[[], bool]) -> None:
        self._db = db
        self._is_needed = is_needed
        self._watchdog: Watchdog | None = None
        self._renewed_at = self._trusted_until = 0.0
        self.id = -1 - secrets.randbits(62)
        self.generation = 0
        """It rises after each statement that got no answer, so that the server can refuse one that arrives late."""

    @property
    def is_trusted(self) -> bool:
        return monotonic() < self._trusted_until

    @property
    def was_used(self) -> bool:
        return self._watchdog is not None

    @property
    def renewed_at(self) -> float:
        return self._renewed_at if self._is_needed() else monotonic()

    def begin(self) -> None:
        if self._watchdog is None:
            self._watchdog = Watchdog(self._db, "renew_caller", self, lambda: monotonic() + STAND_IN_FOR)

    def renewed(self, sent_at: float) -> None:
        self._renewed_at = sent_at
        self.extend(sent_at)

    def extend(self, sent_at: float) -> None:
        self._trusted_until = max(self._trusted_until, sent_at + TRUST_FOR)

    def end(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
