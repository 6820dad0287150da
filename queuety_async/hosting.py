"""Living in someone else's process: web frameworks' lifespans, and the hooks that run beside a worker."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypedDict

import anyio

from .checks import Duration

if TYPE_CHECKING:
    from .app import Queuety

log = logging.getLogger("queuety_async")

Lifespan = Callable[[Any], AbstractAsyncContextManager[Any]]


class WorkerOptions(TypedDict, total=False):
    """The keywords of `Queuety.worker`."""

    queues: Iterable[str] | None
    concurrency: int
    job_timeout: Duration
    shutdown_grace: Duration


def lifespan(app: Queuety, own: Lifespan | None, with_worker: bool, options: WorkerOptions) -> Lifespan:
    if not isinstance(with_worker, bool):
        raise TypeError(f"worker must be True or False, not {with_worker!r}; its options are keywords beside it")
    if options and not with_worker:
        raise ValueError(f"{', '.join(options)} has no meaning with worker=False")
    options = options | {"queues": app.worker(**options).queues}  # Checked now, and an iterator is read once.
    inner = _as_lifespan(own)

    # The worker starts last and stops first, so its jobs can use whatever the host's own lifespan sets up.
    @asynccontextmanager
    async def run(host: Any) -> AsyncIterator[Any]:
        async with app, inner(host) as state, app.worker(**options) if with_worker else nullcontext():
            yield state

    return run


def _as_lifespan(own: Any) -> Lifespan:
    if own is None:
        return lambda _host: nullcontext()
    try:
        inspect.signature(own).bind("the web app")
    except TypeError:
        raise TypeError(
            f"a lifespan is a function of the web app, not a {type(own).__qualname__}: "
            "write lifespan=app.lifespan(), or lifespan=app.lifespan(your_lifespan)"
        ) from None
    return asynccontextmanager(own) if inspect.isasyncgenfunction(own) else own


class SharedHook:
    """Runs a hook once for all of an app's workers: from the first one's start to the last one's end.

    The hook has a task of its own, so it may hold a task group or a cancel scope across its `yield`.
    """

    def __init__(self, hook: Callable[[Queuety], AsyncIterator[None]]) -> None:
        if not inspect.isasyncgenfunction(hook):
            raise TypeError(
                f"worker_lifespan decorates an `async def` that takes the app and yields once, not {hook!r}"
            )
        self._hook = asynccontextmanager(hook)
        self._name = getattr(hook, "__qualname__", repr(hook))
        self._users = 0
        self._task: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def __call__(self, app: Queuety) -> AsyncIterator[None]:
        while self._users == 0 and self._task is not None and not self._task.done():
            await asyncio.wait([self._task])  # It is still stopping.
        if self._users == 0:
            self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._stop = asyncio.Event()
            self._task = asyncio.create_task(self._run(app), name=self._name)
        assert self._task is not None
        task = self._task
        self._users += 1
        try:
            await asyncio.wait([self._started, task], return_when=asyncio.FIRST_COMPLETED)
            if not self._started.done():
                task.result()
            yield
        finally:
            self._users -= 1
            if self._users == 0:
                self._stop.set()
                with anyio.CancelScope(shield=True):
                    if self._started.done():
                        await task
                    elif task.cancel():
                        await asyncio.wait([task])

    async def _run(self, app: Queuety) -> None:
        try:
            async with self._hook(app):
                self._started.set_result(None)
                await self._stop.wait()
        except Exception:
            if self._started.done() and not self._stop.is_set():
                log.exception("the worker_lifespan %s failed while its worker runs", self._name)
            raise
