"""The threads in which `def handle` and `def failed` run."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic
from typing import Any, Protocol

from ..blocking.calls import Cancellation, cancellation
from ..core.logs import get_logger

log = get_logger("queuety_async.jobs")

DEFAULT_THREADS = 16
MAX_THREADS = 10_000


class HasDeadline(Protocol):
    deadline: float


class _Work:
    """One call, from the loop to a thread and back."""

    result: Any = None
    error: BaseException | None = None
    is_done = False
    waiter: asyncio.Future[None]

    def __init__(self, function: Callable[..., Any], args: tuple[object, ...]) -> None:
        self._function = function
        self._args = args
        self.context = contextvars.copy_context()
        self.cancellation = Cancellation()

    def run(self, clean_ups: Sequence[Callable[[], object]]) -> None:
        cancellation.set(self.cancellation)
        try:
            self.result = self._function(*self._args)
        except BaseException as error:
            self.error = error
        for clean_up in clean_ups:
            try:
                clean_up()
            except Exception:  # The work is done, and must not run again for this.
                log.exception("the clean-up %r failed", clean_up)

    def finish(self) -> None:
        self.is_done = True
        if not self.waiter.done():
            self.waiter.set_result(None)


class ThreadPool:
    """It is apart from asyncio's and anyio's, so that jobs and a web server's `def` routes cannot starve each other.

    Each of `clean_ups` is called in the thread after each call. `ThreadPoolExecutor` would not serve: a job that is
    stuck keeps the process from ending, and on Python 3.11 a process that a job forks fails as it exits.
    """

    def __init__(self, size: int, clean_ups: Sequence[Callable[[], object]]) -> None:
        self.loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self._turns = asyncio.Semaphore(size)
        self._clean_ups = clean_ups
        self._queue: SimpleQueue[_Work | None] = SimpleQueue()
        self._size = size
        self._threads = 0
        self._calls = 0

    async def in_turn(self, run: HasDeadline, work: Callable[[Any], Awaitable[Any]], argument: object) -> None:
        """Wait for a free thread before `work` begins, so that the wait uses up no time limit and no rate."""
        time_left, run.deadline = run.deadline - monotonic(), math.inf
        async with self._turns:
            run.deadline = monotonic() + time_left
            await work(argument)

    async def call(self, function: Callable[..., Any], *args: object) -> Any:
        """A thread cannot be interrupted, so a cancellation is raised only once the function has returned."""
        if self._calls == self._threads < self._size:
            threading.Thread(target=self._serve, name=f"queuety-job-{self._threads}", daemon=True).start()
            self._threads += 1
        self._calls += 1
        self._queue.put(work := _Work(function, args))
        cancelled = None
        while not work.is_done:
            work.waiter = self.loop.create_future()
            try:
                await work.waiter
            except asyncio.CancelledError as error:
                cancelled = error
                work.cancellation.cancel()
        self._calls -= 1
        if cancelled is not None:
            raise cancelled from work.error
        if work.error is not None:
            raise work.error
        # A plain decorator around an `async def` looks like a blocking function.
        return await work.result if inspect.iscoroutine(work.result) else work.result

    def _serve(self) -> None:
        with suppress(RuntimeError):  # The worker has given the job back, and its loop has ended.
            while work := self._queue.get():
                work.context.run(work.run, self._clean_ups)
                self.loop.call_soon_threadsafe(work.finish)
                del work  # An idle thread must not keep a large payload alive.

    def close(self) -> None:
        """Each thread ends when it is next idle."""
        for _ in range(self._threads):
            self._queue.put(None)
