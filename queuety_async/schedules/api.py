"""`app.schedules`: storing and changing schedules while the workers run."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import UTC, datetime
from typing import Any, Unpack

from ..client.ref import JobRef, Source
from ..core.checks import name_of
from ..core.errors import QueuetyError
from ..core.job import Job
from ..postgres import callers
from ..postgres.database import Database
from .definition import Declarations, Definition, ScheduleOptions, TickOptions, checked, to_json
from .info import ScheduleInfo, read_schedules
from .rules import read_rule
from .runner import Runner
from .ticker import Ticker


class ScheduleNotFound(QueuetyError, LookupError):
    """No schedule has this name."""


class Schedules:
    """The schedules of an open app's schema. Any process may change them, and any method may raise `DatabaseError`.

    With `connection`, a change is made in that connection's transaction, as a dispatch is.
    """

    def __init__(self, app: Source) -> None:
        self._app = app
        self._declarations = Declarations()
        # An app may be open both on its user's loop and, for blocking calls, in the background.
        self._runners: dict[asyncio.AbstractEventLoop, Runner] = {}

    async def put(self, name: str, job: Job, *, connection: Any = None, **options: Unpack[TickOptions]) -> None:
        """Store a schedule, or replace the one of this name. The options are those of `Queuety.schedule`.

        An unchanged rule keeps its next run, and a paused schedule stays paused.
        Raises `TypeError`, `PayloadError` or `ValueError`, the last also if the name is declared in code.
        """
        definition = self._storable(name, job, options)
        (micros,) = await self._fetch_row(connection, "schedule_clock_micros")
        tick = definition.tick_after(_time_of(micros))
        (is_stored,) = await self._fetch_row(connection, "put_schedule", to_json(tick))
        if not is_stored:
            raise _is_declared(name)

    async def delete(self, name: str, *, connection: Any = None) -> bool:
        """Delete a schedule, and leave the jobs that it has dispatched. Returns false if there was none.

        Raises `ValueError` if it is declared in code.
        """
        self._refuse_declared(name)
        is_deleted, is_declared = await self._fetch_row(connection, "delete_schedule", name)
        if is_declared:
            raise _is_declared(name)
        return bool(is_deleted)

    async def pause(self, name: str, *, connection: Any = None) -> bool:
        """Stop a stored or declared schedule's ticks. Returns false if it was paused. Raises `ScheduleNotFound`."""
        return await self._set_paused(name_of("name", name), connection, True, None)

    async def resume(self, name: str, *, connection: Any = None) -> bool:
        """Go on from the next tick. Returns false if it was not paused. Raises `ScheduleNotFound`."""
        micros, rules = await self._fetch_row(connection, "schedule_rules", name_of("name", name))
        next_runs = {text: read_rule(text).after(_time_of(micros)) for text in rules}
        return await self._set_paused(name, connection, False, to_json(next_runs))

    async def run_now(self, name: str) -> JobRef[Any]:
        """Dispatch a schedule's job now, even if it is paused, and leave its next run as it is.

        With `unique`, an unfinished twin is returned instead. Raises `ScheduleNotFound`.
        """
        id, is_created = await self._fetch_row(None, "run_schedule_now", name_of("name", name))
        if id is None:
            raise _not_found(name)
        return JobRef(self._app, id, is_created)

    async def get(self, name: str) -> ScheduleInfo:
        """A schedule as it is now. Of several rules, this is the next to tick. Raises `ScheduleNotFound`."""
        found = await read_schedules(self._app, [name_of("name", name)])
        if not found:
            raise _not_found(name)
        return found[0]

    def declare(self, job: Job, options: ScheduleOptions) -> None:
        """The work of `Queuety.schedule`."""
        self._declarations.add(job, options)
        for runner in list(self._runners.values())[-1:]:
            runner.on_declared()

    @asynccontextmanager
    async def opened(self, db: Database) -> AsyncIterator[None]:
        """The app keeps this entered for as long as it is open."""
        loop = asyncio.get_running_loop()
        self._runners[loop] = runner = Runner(Ticker(db, self._declarations))
        try:
            yield
        finally:
            del self._runners[loop]
            await runner.close()

    def ticking(self) -> AbstractAsyncContextManager[None]:
        """A worker keeps this entered for as long as it runs."""
        return self._runners[asyncio.get_running_loop()].beside_worker()

    def _storable(self, name: str, job: Job, options: TickOptions) -> Definition:
        self._refuse_declared(name)
        definition = Definition(name, *checked(job, options))
        read_rule(definition.rule.text)  # Workers have only the text, so a time zone must be known by its name.
        return definition

    def _refuse_declared(self, name: str) -> None:
        if name_of("name", name) in self._declarations:
            raise _is_declared(name)

    async def _set_paused(self, name: str, connection: Any, is_paused: bool, next_runs: str | None) -> bool:
        (has_changed,) = await self._fetch_row(connection, "set_schedule_paused", name, is_paused, next_runs)
        if has_changed is None:
            raise _not_found(name)
        return bool(has_changed)

    async def _fetch_row(self, connection: Any, query: str, *args: Any) -> Any:
        db = self._app.db
        if connection is not None:
            return await callers.fetch_row(connection, db.sql[query], *args)
        return (await db.fetch(query, *args))[0]


def _time_of(micros: int) -> datetime:
    """A caller's connection is sent no timestamp, since its driver may not read the server's `DateStyle`."""
    return datetime.fromtimestamp(micros / 1e6, UTC)


def _not_found(name: str) -> ScheduleNotFound:
    return ScheduleNotFound(f"there is no schedule {name!r}: none was put, and no worker has declared one")


def _is_declared(name: str) -> ValueError:
    return ValueError(
        f"the schedule {name!r} is declared with app.schedule(): change it in the code, pause it, or use another name"
    )
