"""The one way that round trips are shared: send what has gathered, and again as soon as that returns.

There is no timer, so a lone call waits for nothing, and batches grow just as load does.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable


class Batcher:
    """Calls `flush` in a task of its own after each `wake`, never two at once.

    Callers leave their work where `flush` finds it, so cancelling a caller cancels no statement.
    """

    def __init__(self, flush: Callable[[], Awaitable[None]]) -> None:
        self._flush = flush
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._woken = False
        self._stopped = False

    @property
    def is_idle(self) -> bool:
        return self._task is None

    def wake(self) -> None:
        self._woken = True
        if self._task is None and not self._stopped:
            self._task = self._loop.create_task(self._run(), context=contextvars.Context())

    async def _run(self) -> None:
        try:
            while self._woken:
                self._woken = False
                await self._flush()
        finally:
            self._task = None

    async def idle(self) -> None:
        while self._task is not None and not self._task.done():
            await asyncio.wait([self._task])

    async def stop(self) -> None:
        self._stopped = True
        if self._task is not None:
            self._task.cancel()
            await self.idle()
