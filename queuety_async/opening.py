"""When an app is open, and on which event loop: its user's, or the background one that serves blocking calls."""

from __future__ import annotations

import asyncio
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Generic, ParamSpec, Self, TypeVar, cast

import anyio

from .blocking.background import LazyOpening, background_loop, inherited, is_background
from .blocking.calls import Call
from .core.context import App, all_apps, called_app, chosen_app, open_apps, refuse_on_loop, running_loop
from .core.errors import ConfigurationError

Parts = TypeVar("Parts")
R = TypeVar("R")
P = ParamSpec("P")

_ON_ANOTHER_LOOP = "this app is open on another event loop: make one app for each loop"


class _LoopOwner:
    """Keeps an app to one event loop, from the start of its first entry to the end of its last exit."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._entries = 0
        self._lock = threading.Lock()

    def acquire(self) -> bool:
        """Return whether this is the first entry. Raises `ConfigurationError` if another loop is the owner."""
        loop = asyncio.get_running_loop()
        with self._lock:
            if self.loop not in (None, loop):
                raise ConfigurationError(_ON_ANOTHER_LOOP)
            self.loop = loop
            self._entries += 1
            return self._entries == 1

    def release(self) -> None:
        with self._lock:
            self._entries -= 1
            if self._entries == 0:
                self.loop = None


class Openable(ABC, Generic[Parts]):
    """The base of `Queuety`, which says what the parts are and how they open."""

    def __init__(self) -> None:
        self._as_app = cast(App, self)
        self._start_closed()
        all_apps.add(self._as_app)

    @abstractmethod
    async def _open(self, closers: AsyncExitStack) -> Parts | None:
        """Open the parts on the running loop, and push what closes them."""

    def _start_closed(self) -> None:
        self._lazy: LazyOpening[Parts] = LazyOpening(lambda closers: self._open(closers))
        self._parts: Parts | None = None
        self._closers = AsyncExitStack()
        self._users = 0
        self._opening = asyncio.Lock()
        self._owner = _LoopOwner()
        self._outer_apps: dict[asyncio.Task[Any] | None, list[App | None]] = {}

    async def __aenter__(self) -> Self:
        """Connect and check the schema. It may be nested; the last exit closes the app.

        Raises `ConfigurationError` while another event loop has it open, or is opening or closing it.
        """
        if is_background(running_loop()):  # It is within a blocking call, for which the app stays open.
            await self._lazy.ensure_open()
            return self
        if self._owner.acquire():
            self._opening = asyncio.Lock()  # The last one may belong to a loop that has ended.
        try:
            async with self._opening:
                if self._users == 0:
                    async with AsyncExitStack() as closers:
                        self._parts = await self._open(closers)
                        self._closers = closers.pop_all()
                    open_apps[self._as_app] = asyncio.get_running_loop()
                self._users += 1
        except BaseException:
            self._owner.release()
            raise
        self._outer_apps.setdefault(asyncio.current_task(), []).append(chosen_app.get())
        chosen_app.set(self._as_app)
        return self

    async def __aexit__(self, *_: object) -> None:
        if is_background(running_loop()):
            return
        # A test framework or a web server may enter in one task and leave in another.
        if outer := self._outer_apps.get(task := asyncio.current_task()):
            chosen_app.set(outer.pop())
            if not outer:
                del self._outer_apps[task]
        try:
            with anyio.CancelScope(shield=True):
                async with self._opening:
                    self._users -= 1
                    if self._users == 0:
                        del open_apps[self._as_app]
                        self._parts = None
                        self._outer_apps.clear()
                        await self._closers.aclose()
        finally:
            self._owner.release()

    def _opened(self) -> Parts:
        """The parts of the open app. Raises `ConfigurationError` if it is not open on this event loop."""
        loop = running_loop()
        if self._parts is not None and self._owner.loop is loop:
            return self._parts
        if self._lazy.parts is not None and is_background(loop):
            return self._lazy.parts
        if self._parts is None:
            raise ConfigurationError("the app is not open: use it inside `async with app:`")
        raise ConfigurationError(_ON_ANOTHER_LOOP)

    def call_sync(self, function: Callable[P, Awaitable[R]], /, *args: P.args, **options: P.kwargs) -> R:
        """Call any async function with this app open, from a thread with no event loop, and wait for its result.

        For example, `app.call_sync(ref.cancel)`. A `connection=` may be a blocking one.
        """
        refuse_on_loop("call_sync()", "await function(…)")
        return self._start_call(partial(function, *args, **options)).wait()  # type: ignore[no-any-return]

    def _start_call(self, work: Callable[[], Awaitable[Any]], *, cancellable: bool = True) -> Call:
        """It runs on the loop where the app is open, as a web server's or a worker's, or else in the background."""
        home = open_apps.get(self._as_app)
        loop = home if home is not None and home.is_running() else background_loop()

        async def with_app_open() -> Any:
            if loop is not home:
                await self._lazy.ensure_open()
            chosen_app.set(self._as_app)
            called_app.set(self._as_app)
            return await work()

        return Call(loop, with_app_open, cancellable=cancellable)

    def close_sync(self) -> None:
        """Close the connections that blocking calls have opened. The next such call opens new ones."""
        self._lazy.close()


def _close_apps_in_child() -> None:
    """A forked child has none of its parent's event loops, so each app opens afresh there."""
    open_apps.clear()
    for app in all_apps:
        if isinstance(app, Openable):
            inherited.append(vars(app).copy())
            app._start_closed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_apps_in_child)
