"""The journal of a real run, which keeps its steps in the database."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from asyncpg import Record

from ..client.ref import result_of
from ..core.errors import Bury, DatabaseError, Defer, Return, Superseded, deciding, is_failure
from ..core.job import Middleware
from ..core.payload import decode_value
from ..worker.run import Run, Suspend
from ..worker.wire import Checkpoint, WaitState
from . import functions
from .children import columns_of
from .journal import MAX_CHILDREN, MAX_STEPS, Journal, timed_out
from .layers import run_within
from .suspension import Blocked, Suspender

# To come back from a suspension, a job replays its steps. So the more it has, the longer it would rather wait in
# place, which keeps the replays to a small share of its time. It only does so early within its time limits.
PATIENCE_PER_STEP = 0.0005
LEAST_PATIENCE, MOST_PATIENCE = 0.01, 5.0
SHARE_OF_TIME_LIMIT = 0.25

_Stored = tuple[str, str, str | None]
"""A step's kind, status and result."""


class DurableJournal(Journal):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._write = run.services.checkpoints.write
        self._suspender = Suspender(run)
        self._stored: dict[str, _Stored] = {}
        self._is_loaded = not run.details.has_steps
        self._loading = None if self._is_loaded else asyncio.Lock()
        self._children = 0
        if run.layers:
            _forget_names_on_start(run, self.used_names)

    def run(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], layers: Sequence[Middleware]
    ) -> Awaitable[Any]:
        return self._step(name, "run", self._call, function, args, layers)

    async def sleep(self, name: str, seconds: float) -> None:
        await self._step(name, "sleep", self._sleep, seconds)

    async def wait_for(self, name: str, timeout: float | None) -> Any:
        return await self._step(name, "signal", self._wait_for, timeout)

    async def gather(self, name: str, jobs: list[Any]) -> list[Any]:
        results: list[Any] = await self._step(name, "children", self._gather, jobs)
        return results

    async def _step(self, name: str, kind: str, work: Callable[..., Any], *args: Any) -> Any:
        self.use(name)
        try:
            with self._suspender:
                if not self._is_loaded:
                    await self._load()
                self._check(name, kind)
                return await work(name, *args)
        except Blocked as raised:
            blocked = raised
        except BaseException:
            if name not in self._stored:
                self.used_names.discard(name)  # The handler may try it again.
            raise
        if self._run.is_being_buried:
            raise RuntimeError(
                f"the step {name!r} has to wait, which a job cannot do in failed(): dispatch another job"
            )
        await self._suspender.block(blocked)

    def _check(self, name: str, kind: str) -> None:
        if self._run.completing:
            raise RuntimeError(f"the step {name!r} comes after current_job().complete(), which has ended the job")
        if (stored := self._stored.get(name)) is None:
            if len(self._stored) >= MAX_STEPS:
                raise Bury(f"a job may have {MAX_STEPS:,} steps, and {name!r} is one more: dispatch a job to go on")
        elif stored[0] != kind:
            raise ValueError(f"this job's step {name!r} was of the kind {stored[0]!r}, and is now {kind!r}: rename it")

    async def _load(self) -> None:
        assert self._loading is not None
        async with self._loading:
            if not self._is_loaded:
                ((names, *columns, self._children),) = await self._fetch("load_steps", self._run.id)
                self._stored = dict(zip(names, zip(*columns, strict=True), strict=True)) if names else {}
                self._is_loaded = True

    async def _fetch(self, query: str, *args: object) -> list[Record]:
        """Each of these statements can be sent again, so an outage only puts the job off."""
        try:
            return await self._run.services.client.db.fetch(query, *args, timeout=60)
        except DatabaseError as error:
            if (error.sqlstate or "").startswith(("22", "54")):
                raise
            raise Blocked(Defer(1, f"its steps could not be reached: {error}")) from error

    async def _store(self, name: str, kind: str, result: str | None, seconds: float | None) -> WaitState | None:
        run = self._run
        try:
            return await self._write(Checkpoint(run.id, run.claim, name, kind, result, seconds))
        except Superseded:
            raise self._superseded() from None

    def _superseded(self) -> Blocked:
        """The steps in flight are stopped too, since none of them could be stored."""
        self._run.interrupt(cause := Return("the job is no longer this worker's"))
        return Blocked(cause)

    async def _call(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], layers: Sequence[Middleware]
    ) -> Any:
        is_async, kind = functions.describe(function)
        if (stored := self._stored.get(name)) is not None:
            return decode_value(kind, stored[2] or "null")
        began, call = monotonic(), partial(functions.call, name, function, args, is_async)
        try:
            value = await (run_within(self._run, layers, call, self._patience) if layers else call())
        except Exception as error:
            if isinstance(signal := deciding(error), Defer) and not is_failure(signal):
                raise Blocked(signal) from None
            raise
        text = functions.encode_result(name, value, kind)
        # From here on the result may be stored, even if this task is cancelled.
        self._stored[name] = "run", "done", text
        try:
            await self._store(name, "run", text, monotonic() - began)
        except DatabaseError:
            del self._stored[name]
            raise
        self._run.refresh_attempts()
        return None if value is None else decode_value(kind, text)

    def _patience(self) -> float:
        """For how many seconds a step may wait in place."""
        patience = len(self._stored) * PATIENCE_PER_STEP
        if patience < LEAST_PATIENCE:
            return 0
        run, now = self._run, monotonic()
        ends_at = min([run.deadline, *(now - limit.overdue_for for limit in run.time_limits)])
        return min(patience, MOST_PATIENCE, run.claimed_at + (ends_at - run.claimed_at) * SHARE_OF_TIME_LIMIT - now)

    async def _look(self, name: str, kind: str, seconds: float | None) -> WaitState:
        """Begin a wait, or see if one that has begun is over."""
        stored = self._stored.get(name)
        if stored is not None and stored[1] != "waiting":
            return WaitState(stored[1], stored[2], None)
        state = await self._store(name, kind, None, seconds)
        assert state is not None
        self._stored[name] = kind, state.status, state.result
        if state.status != "waiting":
            self._run.refresh_attempts()
        return state

    async def _sleep(self, name: str, seconds: float) -> None:
        while (state := await self._look(name, "sleep", seconds)).status == "waiting":
            if state.due_in is None or state.due_in > self._patience():
                raise Blocked(Suspend(f"sleeps in the step {name!r}"))
            await asyncio.sleep(state.due_in)

    async def _wait_for(self, name: str, timeout: float | None) -> Any:
        state = await self._look(name, "signal", timeout)
        if state.status == "waiting":
            raise Blocked(Suspend(f"waits for the signal {name!r}"))
        if state.status == "timed out":
            raise timed_out(name)
        return decode_value(Any, state.result or "null")

    async def _gather(self, name: str, jobs: list[Any]) -> list[Any]:
        waiting = Blocked(Suspend(f"waits for its children in the step {name!r}"))
        if name not in self._stored and jobs:
            await self._start_children(name, jobs)
            raise waiting
        if (await self._look(name, "children", None)).status == "waiting":
            raise waiting
        endings = await self._fetch("child_endings", self._run.id, name)
        if any(ending["status"] is None for ending in endings):
            raise waiting  # Someone has just retried one of them.
        return [result_of(ending) for ending in endings]

    async def _start_children(self, name: str, jobs: list[Any]) -> None:
        run = self._run
        if self._children + len(jobs) > MAX_CHILDREN:
            raise Bury(f"a job may have {MAX_CHILDREN:,} children: split the step {name!r} among children of its own")
        columns = columns_of(jobs, run)
        self._children += len(jobs)
        ((is_owner,),) = await self._fetch("start_children", run.id, run.claim, name, *columns)
        if not is_owner:
            raise self._superseded()
        self._stored[name] = "children", "waiting", None


def _forget_names_on_start(run: Run, names: set[str]) -> None:
    """A middleware may call the handler once more in the same run, which replays it."""
    names.clear()
    run.on_start(partial(_forget_names_on_start, run, names))
