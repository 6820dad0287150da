"""Runs an open app's ticker: beside each worker, or alone for a schedule that was declared with no worker running."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ..core.service import Service
from .ticker import Ticker


class Runner:
    def __init__(self, ticker: Ticker) -> None:
        self._ticker = ticker
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[Service, asyncio.Task[None]] = {}
        self._is_closed = False

    @asynccontextmanager
    async def beside_worker(self) -> AsyncIterator[None]:
        """What is overdue is dispatched before the worker starts, so that `drain()` runs it."""
        await self._ticker.catch_up()
        service = self._start(with_stored=True)
        try:
            yield
        finally:
            await self._stop(service)

    def on_declared(self) -> None:
        """Have a new declaration tick. It may be called from any thread."""
        self._loop.call_soon_threadsafe(self._wake_or_start, context=contextvars.Context())

    async def close(self) -> None:
        self._is_closed = True
        for service in list(self._tasks):
            await self._stop(service)

    def _wake_or_start(self) -> None:
        for service in self._tasks:
            service.wake()
        if not self._tasks and not self._is_closed:
            self._start(with_stored=False)

    def _start(self, *, with_stored: bool) -> Service:
        service = Service("dispatching scheduled jobs", partial(self._ticker.step, with_stored))
        self._tasks[service] = self._loop.create_task(service.run(), name="queuety-schedules")
        return service

    async def _stop(self, service: Service) -> None:
        if task := self._tasks.pop(service, None):
            task.cancel()
            await asyncio.wait([task])
