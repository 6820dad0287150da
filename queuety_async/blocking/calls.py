"""A blocking call: a thread waits while an event loop does the work.

The loop can hand work back to the waiting thread. That is how a statement runs on a blocking connection, which
belongs to that thread, in the middle of async code that knows nothing of threads.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from ..core.errors import ConfigurationError

T = TypeVar("T")

CHECK_LOOP_EVERY = 0.5
_LOOP_ENDED = "the event loop on which the app was open has ended, so this call could not finish"


class Cancellation:
    """Passes a job's cancellation on to the calls that its thread waits in, now and later. The loop owns it."""

    has_happened = False
    tasks: tuple[asyncio.Task[None], ...] = ()

    def cancel(self) -> None:
        self.has_happened = True
        for task in self.tasks:
            task.cancel()


class _Answer(NamedTuple):
    value: Any
    error: BaseException | None = None


class _Request(NamedTuple):
    function: Callable[[], Any]
    future: Future[Any]


cancellation: contextvars.ContextVar[Cancellation | None] = contextvars.ContextVar("cancellation", default=None)
current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar("current_call", default=None)


class Call:
    """Runs `work` on `loop`, in a copy of this thread's context. The thread must then call `wait`.

    anyio's portal wakes the calling thread twice for each call, and cannot hand work back to it.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[Any]], *, cancellable: bool = False
    ) -> None:
        self.is_over = False
        self._loop = loop
        self._inbox: SimpleQueue[_Answer | _Request] = SimpleQueue()
        self._cancellation = cancellation.get() if cancellable else None
        self._task: asyncio.Task[None] | None = None
        self.on_loop(lambda: setattr(self, "_task", loop.create_task(self._run(work))))

    def on_loop(self, function: Callable[[], object]) -> None:
        try:
            self._loop.call_soon_threadsafe(function)
        except RuntimeError:
            raise ConfigurationError(_LOOP_ENDED) from None

    def wait(self) -> Any:
        """Serve the loop's requests until it answers. Returns the answer, or raises what `work` raised."""
        try:
            while isinstance(message := self._receive(), _Request):
                _serve(message)
        except BaseException:  # It is Ctrl-C, or a signal handler's error.
            self.is_over = True
            with suppress(ConfigurationError):
                self.on_loop(lambda: self._task and self._task.cancel())
            raise
        if message.error is not None:
            raise message.error
        return message.value

    def answer_early(self, value: object) -> None:
        """Have `wait` return while the work goes on. A second `wait` gets its result."""
        self._inbox.put(_Answer(value))

    def in_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        """From the loop, have the waiting thread call `function`."""
        future: Future[T] = Future()
        self._inbox.put(_Request(function, future))
        return asyncio.wrap_future(future)

    def _receive(self) -> _Answer | _Request:
        while True:
            try:
                return self._inbox.get(timeout=CHECK_LOOP_EVERY)
            except Empty:
                if self._loop.is_closed() and self._inbox.empty():
                    raise ConfigurationError(_LOOP_ENDED) from None

    async def _run(self, work: Callable[[], Awaitable[Any]]) -> None:
        current_call.set(self)
        try:
            answer = _Answer(await (self._run_cancellably(self._cancellation, work) if self._cancellation else work()))
        except asyncio.CancelledError as error:
            is_the_jobs = self._cancellation is not None and self._cancellation.has_happened
            answer = _Answer(None, error if is_the_jobs else ConfigurationError(_LOOP_ENDED))
        except BaseException as error:  # Even SystemExit belongs to the caller, and must not end the loop.
            answer = _Answer(None, error)
        self.is_over = True
        self._inbox.put(answer)

    async def _run_cancellably(self, cancellation: Cancellation, work: Callable[[], Awaitable[Any]]) -> Any:
        if cancellation.has_happened or self._task is None:
            raise asyncio.CancelledError
        cancellation.tasks += (self._task,)
        try:
            return await work()
        finally:
            cancellation.tasks = tuple(task for task in cancellation.tasks if task is not self._task)


def _serve(request: _Request) -> None:
    if request.future.set_running_or_notify_cancel():
        try:
            request.future.set_result(request.function())
        except Exception as error:
            request.future.set_exception(error)
