"""What the parts of `Admin` share: the app, and the ways to read and to act."""

from __future__ import annotations

from typing import Any

from ..app import Queuety
from ..core.errors import QueuetyError
from .scans import Scans

SEARCH_TIMEOUT = 120


class NotFound(QueuetyError, LookupError):
    """No queue, limit or throttle has this name."""


class AdminBase:
    def __init__(self, app: Queuety, *, polling: bool = False) -> None:
        self.app = app
        self._scans = Scans(self._search, reuse=polling)

    async def _search(self, query: str, *args: Any) -> list[Any]:
        return await self.app.db.fetch(query, *args, timeout=SEARCH_TIMEOUT)

    async def _act(self, query: str, *args: Any) -> list[Any]:
        try:
            return await self.app.db.fetch(query, *args)
        finally:
            self._scans.forget()
