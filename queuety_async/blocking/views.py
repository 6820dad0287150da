"""Lets a thread use objects that belong to an event loop."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from ..core.context import running_loop
from .calls import Call, current_call

T = TypeVar("T")


class ThreadView:
    """Stands for `target` in another thread. Its attributes are read as they are, and its methods run on `loop`."""

    def __init__(self, target: object, loop: asyncio.AbstractEventLoop) -> None:
        self._target = target
        self._loop = loop

    def __str__(self) -> str:
        return str(self._target)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not inspect.ismethod(value) or name.endswith("_sync") or name == "check_cancelled":
            return value

        def call(*args: Any, **options: Any) -> Any:
            if running_loop() is self._loop:
                return value(*args, **options)
            if inspect.iscoroutinefunction(value):
                has_twin = hasattr(self._target, f"{name}_sync")
                cure = f"call {name}_sync()" if has_twin else "pass it to app.call_sync()"
                raise RuntimeError(f"{name}() is async, and this thread is not the worker's event loop: {cure}")

            async def work() -> Any:
                return value(*args, **options)

            return Call(self._loop, work).wait()

        return call


class BlockingContext(Generic[T]):
    """An async context manager, for a plain `with`. One task enters it, holds it for the block, and leaves it.

    `start` begins a call on the loop, where `make` is called.
    """

    def __init__(
        self,
        start: Callable[[Callable[[], Awaitable[Any]]], Call],
        make: Callable[[], AbstractAsyncContextManager[T]],
    ) -> None:
        self._start = start
        self._make = make
        self._call: Call | None = None

    def __enter__(self) -> T:
        if self._call is not None:
            raise RuntimeError("this permit has been used: call acquire() for each block")
        self._call = self._start(self._hold)
        return cast(T, self._call.wait())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._call is not None
        self._call.on_loop(lambda: self._block_ended.set_result(error))
        self._call.wait()

    async def _hold(self) -> None:
        loop, call = asyncio.get_running_loop(), cast(Call, current_call.get())
        self._block_ended: asyncio.Future[BaseException | None] = loop.create_future()
        async with self._make() as value:
            call.answer_early(ThreadView(value, loop))
            # The block cannot be interrupted, so what it holds is kept until it ends.
            cancelled = None
            while not self._block_ended.done():
                try:
                    await asyncio.shield(self._block_ended)
                except asyncio.CancelledError as error:
                    if call.is_over:  # The thread was interrupted before its block began.
                        raise
                    cancelled = error
            if failure := self._block_ended.result() or cancelled:
                raise failure
