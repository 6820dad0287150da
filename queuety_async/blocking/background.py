"""Where blocking calls run while their app is open on no event loop: on one that the process keeps in a thread."""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

import anyio

from .calls import Call

P = TypeVar("P")

inherited: list[object] = []
"""What a forked child must neither use nor finalize, since its parent still does."""


class _BackgroundLoop:
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.openings: set[LazyOpening[Any]] = set()
        self._lock = threading.Lock()

    def start(self) -> asyncio.AbstractEventLoop:
        """The thread is a daemon and never stops, so it also serves what dispatches as the process exits."""
        with self._lock:
            if self.loop is None:
                started: Future[asyncio.AbstractEventLoop] = Future()
                threading.Thread(target=_run_loop, args=[started], name="queuety-blocking", daemon=True).start()
                self.loop = started.result()
            return self.loop


def _run_loop(started: Future[asyncio.AbstractEventLoop]) -> None:
    async def serve() -> None:
        started.set_result(asyncio.get_running_loop())
        await anyio.sleep_forever()

    options = {"use_uvloop": find_spec("uvloop") is not None}
    try:
        contextvars.Context().run(lambda: anyio.run(serve, backend_options=options))
    except Exception as error:
        started.set_exception(error)


_background = _BackgroundLoop()


def background_loop() -> asyncio.AbstractEventLoop:
    """The loop, which starts on first use."""
    return _background.loop or _background.start()


def is_background(loop: asyncio.AbstractEventLoop | None) -> bool:
    return loop is not None and loop is _background.loop


class LazyOpening(Generic[P]):
    """An app's parts on the background loop. They open on first use, and close with `close` or the process."""

    def __init__(self, open: Callable[[AsyncExitStack], Awaitable[P | None]]) -> None:
        self.parts: P | None = None
        self._open = open
        self._closers = AsyncExitStack()
        self._opening: asyncio.Task[None] | None = None

    async def ensure_open(self) -> None:
        """Callers that come together share one attempt, so that an outage costs them one timeout and not one each."""
        if self.parts is not None:
            return
        if self._opening is None:
            self._opening = asyncio.create_task(self._open_once(), context=contextvars.Context())
        await asyncio.shield(self._opening)

    async def _open_once(self) -> None:
        try:
            async with AsyncExitStack() as closers:
                self.parts = await self._open(closers)
                self._closers = closers.pop_all()
            if self.parts is not None:
                _background.openings.add(self)
        finally:
            self._opening = None

    def close(self) -> None:
        """Blocks until the connections are closed."""
        if self.parts is not None:
            Call(background_loop(), self._close).wait()

    async def _close(self) -> None:
        _background.openings.discard(self)
        self.parts = None
        await self._closers.pop_all().aclose()


@atexit.register
def _close_all() -> None:
    """Workers hear at once of what a script has just committed, and an embedded server is let go."""
    for opening in _background.openings.copy():
        with suppress(RuntimeError):  # Python 3.12 starts no thread this late. The process's end closes the rest.
            opening.close()


def _start_afresh() -> None:
    global _background
    inherited.append(_background)
    _background = _BackgroundLoop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
