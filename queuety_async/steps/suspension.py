"""Decides when a run is suspended: once a step has to wait, and no other is in flight."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import NoReturn

from ..core.errors import Defer
from ..limits.requests import Need
from ..worker.run import Run, Suspend
from .locks import keep_locks

# When a step ends, its branch has this many turns of the event loop in which to begin its next.
QUIET_TURNS = 12


class Blocked(Exception):
    """A step cannot go on in this run. If it waits at a gate, `needs` is what its job must be granted for it."""

    def __init__(self, cause: Defer, needs: Sequence[Need] = ()) -> None:
        self.cause = cause
        self.needs = needs

    @property
    def is_only_waiting(self) -> bool:
        """Whether it waits for a time, a signal or children, as opposed to a limit or a deferral."""
        return isinstance(self.cause, Suspend) and self.cause.gate is None


class Suspender:
    """The run is interrupted, as it is for a timeout, so its job is suspended whatever the handler catches."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._blocked: dict[asyncio.Future[None], Blocked] = {}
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

    async def block(self, step: Blocked) -> NoReturn:
        """Wait to be cancelled. If the handler does that first, as when it races two steps, the job goes on."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._blocked[future] = step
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
                    await keep_locks(self._run)
                if self._is_unchanged(changes):
                    return self._interrupt()
        finally:
            self._task = None

    def _is_unchanged(self, changes: int) -> bool:
        return self._changes == changes and not self._in_flight and not all(f.done() for f in self._blocked)

    def _interrupt(self) -> None:
        """A limit or a deferral comes first. The job looks at its other waits again when it is back from that."""
        steps = [step for future, step in self._blocked.items() if not future.done()]
        first = min(steps, key=lambda step: step.is_only_waiting)
        if first.needs:
            self._run.last_needs = first.needs
        self._run.interrupt(first.cause)
        for future in self._blocked:
            future.cancel()
