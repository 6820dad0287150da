"""Decides when a run is suspended: once a step has to wait, and no other is in flight."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

from ..core.errors import Defer
from ..worker.run import Run, Suspend

# When a step ends, its branch has this many turns of the event loop in which to begin its next.
QUIET_TURNS = 12


class Suspender:
    """The run is interrupted, as it is for a timeout, so its job is suspended whatever the handler catches."""

    def __init__(self, run: Run, prepare: Callable[[Defer], Awaitable[Defer]]) -> None:
        """`prepare` is called last of all, and returns what to interrupt the run with."""
        self._run = run
        self._prepare = prepare
        self._blocked: dict[asyncio.Future[None], Defer] = {}
        self._task: asyncio.Task[None] | None = None
        self._in_flight = 0
        self._changes = 0

    def __enter__(self) -> None:
        """Mark a step as in flight. None begins once the run has been interrupted."""
        if self._run.interruptions or self._run.is_over:
            raise asyncio.CancelledError
        self._in_flight += 1

    def __exit__(self, *_: object) -> None:
        self._in_flight -= 1
        self._note_change()

    async def block(self, cause: Defer) -> NoReturn:
        """Wait to be cancelled. If the handler does that first, as when it races two steps, the cause is withdrawn."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._blocked[future] = cause
        self._note_change()
        try:
            await future
        finally:
            del self._blocked[future]
        raise asyncio.CancelledError

    def _note_change(self) -> None:
        self._changes += 1
        if self._blocked and not self._in_flight and self._task is None:
            self._task = asyncio.create_task(self._suspend_if_quiet())

    async def _suspend_if_quiet(self) -> None:
        try:
            while self._blocked and not self._in_flight:
                changes = self._changes
                for _ in range(QUIET_TURNS):
                    await asyncio.sleep(0)
                if self._is_unchanged(changes):
                    cause = await self._prepare(self._cause())
                    if self._is_unchanged(changes):
                        return self._interrupt(cause)
        finally:
            self._task = None

    def _is_unchanged(self, changes: int) -> bool:
        return self._changes == changes and not self._in_flight and not all(f.done() for f in self._blocked)

    def _cause(self) -> Defer:
        """A limit or a deferral comes first. The job looks at its other waits again when it is back from that."""
        causes = [cause for future, cause in self._blocked.items() if not future.done()]
        return next((cause for cause in causes if not isinstance(cause, Suspend) or cause.gate), causes[0])

    def _interrupt(self, cause: Defer) -> None:
        self._run.interrupt(cause)
        for future in self._blocked:
            future.cancel()
