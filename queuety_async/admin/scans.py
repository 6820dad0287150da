"""Keeps those who poll from taking the database away from the workers."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

CHEAP = 0.1
REUSE_FACTOR = 20
MAX_AGE = 15.0


class Scans:
    """Runs the readings that may go through the whole backlog.

    A cheap one is always fresh. With `reuse`, a costly one is kept for twenty times as long as it took,
    so it takes about a twentieth of one core however many people watch.
    """

    def __init__(self, fetch: Callable[..., Awaitable[list[Any]]], *, reuse: bool) -> None:
        self._reuse = reuse
        self._fetch = fetch
        self._kept: dict[tuple[Any, ...], tuple[float, list[Any]]] = {}
        self._turn: asyncio.Lock | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def fetch(self, *query: Any) -> list[Any]:
        # One at a time, which also leaves the rest of the app's pool to its dispatches.
        if self._turn is None or self._loop is not asyncio.get_running_loop():
            self._turn, self._loop = asyncio.Lock(), asyncio.get_running_loop()
        async with self._turn:
            began = monotonic()
            kept = self._kept = {key: entry for key, entry in self._kept.items() if entry[0] > began}
            if query in kept:
                return kept[query][1]
            rows = await self._fetch(*query)
            took = monotonic() - began
            if self._reuse and took > CHEAP:
                kept[query] = monotonic() + min(took * REUSE_FACTOR, MAX_AGE), rows
            return rows

    def forget(self) -> None:
        """After an action. A reading in flight is forgotten too, since it may predate the action."""
        self._kept = {}
