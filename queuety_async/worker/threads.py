"""Notes which threads a job has started, since a thread goes on after the task that awaited it is cancelled.

Neither asyncio nor anyio offers a hook for that, so their two ways into a thread are wrapped. Outside a job, the
wrappers only pass the call on.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, Protocol, TypeVar, cast

from anyio._backends._asyncio import AsyncIOBackend

from ..core.context import running_job

T = TypeVar("T")


class HasThreads(Protocol):
    threads: set[object] | None
    """It has a token for each call that is running in a thread, and is None until the job first makes one."""


def watch_threads() -> None:
    """Start noting threads, for the running loop."""
    _wrap_anyio()
    loop = asyncio.get_running_loop()
    if "run_in_executor" not in vars(loop):
        original = loop.run_in_executor

        def run_in_executor(executor: Executor | None, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
            is_thread = executor is None or isinstance(executor, ThreadPoolExecutor)
            return original(executor, _noted(function) if is_thread else function, *args)

        vars(loop)["run_in_executor"] = run_in_executor


async def outlast(threads: set[object]) -> None:
    """Wait for these threads to end, whatever tries to cancel the wait."""
    # If the job was cancelled, a call that had just been handed to its thread may be about to begin.
    may_begin = (task := asyncio.current_task()) is not None and task.cancelling() > 0
    while threads or may_begin:
        may_begin = False
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0.005)


@cache
def _wrap_anyio() -> None:
    original = AsyncIOBackend.run_sync_in_worker_thread

    def run_sync_in_worker_thread(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return original(_noted(function), *args, **options)

    AsyncIOBackend.run_sync_in_worker_thread = staticmethod(run_sync_in_worker_thread)  # type: ignore[assignment]


def _noted(function: Callable[..., T]) -> Callable[..., T]:
    run = cast("HasThreads | None", running_job.get())
    if run is None:
        return function
    threads = run.threads = set() if run.threads is None else run.threads

    def call(*args: Any) -> T:
        threads.add(token := object())
        try:
            return function(*args)
        finally:
            threads.remove(token)

    return call
