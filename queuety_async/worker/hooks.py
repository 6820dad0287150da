"""The hooks that run beside a worker, from its start to its end."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar, copy_context
from typing import Any

import anyio

from ..core.logs import get_logger

log = get_logger("queuety_async")


class SetVariables(dict[ContextVar[Any], Any]):
    """The context variables that a hook set before its `yield`, for jobs to see."""

    def apply(self, undo: ExitStack) -> None:
        for variable, value in self.items():
            undo.callback(variable.reset, variable.set(value))


class SharedHook:
    """Runs a hook once for all of an app's workers: from the first one's start to the last one's end.

    The hook has a task of its own, so it may hold a task group or a cancel scope across its `yield`.
    """

    def __init__(self, hook: Callable[[Any], AsyncIterator[None]]) -> None:
        if not inspect.isasyncgenfunction(hook):
            raise TypeError(
                f"worker_lifespan decorates an `async def` that takes the app and yields once, not {hook!r}"
            )
        self._hook = asynccontextmanager(hook)
        self._name = getattr(hook, "__qualname__", repr(hook))
        self._users = 0
        self._task: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def __call__(self, app: Any) -> AsyncIterator[SetVariables]:
        while self._users == 0 and self._task is not None and not self._task.done():
            await asyncio.wait([self._task])  # It is still stopping.
        if self._users == 0:
            self._started: asyncio.Future[SetVariables] = asyncio.get_running_loop().create_future()
            self._stop = asyncio.Event()
            self._task = asyncio.create_task(self._run(app), name=self._name)
        assert self._task is not None
        task = self._task
        self._users += 1
        try:
            either: list[asyncio.Future[Any]] = [self._started, task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not self._started.done():
                task.result()
            yield self._started.result()
        finally:
            self._users -= 1
            if self._users == 0:
                self._stop.set()
                with anyio.CancelScope(shield=True):
                    if self._started.done():
                        await task
                    elif task.cancel():
                        await asyncio.wait([task])

    async def _run(self, app: Any) -> None:
        before = copy_context()
        try:
            async with self._hook(app):
                now = copy_context().items()
                changed = [(each, value) for each, value in now if each not in before or before[each] is not value]
                self._started.set_result(SetVariables(changed))
                await self._stop.wait()
        except Exception:
            if self._started.done() and not self._stop.is_set():
                log.exception("the worker_lifespan %s failed while its worker runs", self._name)
            raise
