"""What the parts of `Admin` share: the app, and the ways to read and to act."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, TypeVar

from ..app import Queuety
from ..core.errors import QueuetyError
from .scans import Scans

T = TypeVar("T")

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
        return await self._acting(self.app.db.fetch(query, *args))

    async def _acting(self, action: Awaitable[T]) -> T:
        """Readings that were kept from before an action must not be shown after it."""
        try:
            return await action
        finally:
            self._scans.forget()
