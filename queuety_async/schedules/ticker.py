"""Dispatches the ticks that are due. Only the database's clock says what time it is."""

from __future__ import annotations

import asyncio
from datetime import datetime
from math import inf
from time import monotonic
from typing import NamedTuple

import asyncpg
import msgspec

from ..core.errors import ConfigurationError, DatabaseError
from ..core.logs import get_logger
from ..postgres.database import Database
from .definition import Declarations, Definition, RuleTick, to_json
from .rules import read_rule

log = get_logger("queuety_async")

BATCH = 500
# An edit sends no notification, so this bounds how late a worker learns of a new or earlier tick.
POLL_EVERY = 0.75
RETRY_AFTER = 0.5
DECLARE_EVERY = 10
FORGET_AFTER = 7 * 86_400
# This is also a new worker's wait before it first forgets any, so that after downtime other apps can come back first.
FORGET_EVERY = 3600


class DueRule(NamedTuple):
    name: str
    rule: str
    is_stored: bool
    has_failed: bool


class _Round(NamedTuple):
    """What one look at the due rules found. `latest` is when the last of them fell due."""

    clock: datetime
    found: int
    latest: datetime
    pause: float


class Ticker:
    """Ticks an open app's declared schedules and, `with_stored`, all stored ones. It keeps none of those in memory."""

    def __init__(self, db: Database, declarations: Declarations) -> None:
        self._db = db
        self._declarations = declarations
        self._declared: dict[tuple[str, str], Definition] = {}
        self._unreadable_rules: set[str] = set()
        self._logged: set[str] = set()
        self._declare_at = 0.0
        self._forget_at = monotonic() + FORGET_EVERY
        self._turn = asyncio.Lock()

    async def catch_up(self) -> None:
        """Dispatch every tick that is overdue, as a worker starts."""
        self._declare_at, self._forget_at = 0.0, monotonic() + FORGET_EVERY
        first = last = await self._run_round(with_stored=True)
        while last.found == BATCH and last.latest <= first.clock:
            last = await self._run_round(with_stored=True)

    async def step(self, with_stored: bool) -> float:
        """Dispatch one batch of due ticks. Returns the seconds until the next step is wanted."""
        if monotonic() >= self._forget_at:
            self._forget_at = monotonic() + FORGET_EVERY
            await self._db.fetch("forget_schedules", FORGET_AFTER)
        return min((await self._run_round(with_stored)).pause, self._forget_at - monotonic())

    async def _run_round(self, with_stored: bool) -> _Round:
        async with self._turn:
            await self._declare_if_due()
            names, rules = [name for name, _ in self._declared], [rule for _, rule in self._declared]
            ((clock, found, latest, next_check),) = await self._db.fetch(
                "due_rules", names, rules, with_stored, list(self._unreadable_rules), BATCH
            )
            if due := msgspec.json.decode(found, type=list[DueRule]):
                await self._tick(clock, due)
                return _Round(clock, len(due), latest, 0.001)
            until_next = inf if next_check is None else (next_check - clock).total_seconds()
            return _Round(clock, 0, clock, min(until_next, POLL_EVERY))

    async def _declare_if_due(self) -> None:
        declared = self._declarations.by_key
        if not declared or (declared is self._declared and monotonic() < self._declare_at):
            return
        ((clock,),) = await self._db.fetch("schedule_clock")
        ticks = [definition.tick_after(clock) for definition in declared.values()]
        ((is_busy, taken),) = await self._db.fetch("declare_schedules", to_json(ticks))
        self._declared, self._declare_at = declared, monotonic() + (RETRY_AFTER if is_busy else DECLARE_EVERY)
        for name in taken:
            self._log_once(
                f"the schedule {name!r} is declared in code, but a stored one has that name and runs in its place: "
                "delete the stored one, or rename either"
            )

    async def _tick(self, clock: datetime, due: list[DueRule]) -> None:
        following = {text: self._following(text, clock) for text in {each.rule for each in due if each.is_stored}}
        together, alone = [], []
        for each in due:
            if not each.is_stored:
                tick = self._declared[each.name, each.rule].tick_after(clock)
            elif moment := following[each.rule]:
                tick = RuleTick(each.name, each.rule, moment)
            else:
                continue
            if each.has_failed:
                alone.append(tick)
            else:
                together.append(tick)
        if together:
            await self._send(clock, together, is_first_try=True)
        for tick in alone:
            await self._send(clock, [tick], is_first_try=False)

    def _following(self, text: str, clock: datetime) -> datetime | None:
        """A stored rule that this process cannot follow is left to the workers that can."""
        try:
            return read_rule(text).after(clock)
        except (ValueError, ConfigurationError) as error:
            self._unreadable_rules.add(text)
            self._log_once(f"this worker cannot tick some stored schedules: {error}")
            return None

    async def _send(self, clock: datetime, ticks: list[RuleTick], *, is_first_try: bool) -> None:
        """A batch that PostgreSQL refuses is split, until the ticks at fault are alone and can be postponed."""
        try:
            await self._db.fetch("tick", clock, to_json(ticks))
        except DatabaseError as error:
            if error.sqlstate is None:
                raise
            if len(ticks) == 1:
                return await self._postpone(ticks[0], error, is_first_try)
            for half in ticks[: len(ticks) // 2], ticks[len(ticks) // 2 :]:
                await self._send(clock, half, is_first_try=is_first_try)

    async def _postpone(self, tick: RuleTick, error: DatabaseError, is_first_try: bool) -> None:
        is_held = error.sqlstate == asyncpg.LockNotAvailableError.sqlstate
        why = "an open transaction holds its job's key" if is_held else str(error)
        if is_first_try:
            log.warning("the schedule %r cannot dispatch its job, and will keep trying: %s", tick.name, why)
        await self._db.fetch("postpone_tick", tick.name, tick.rule, why, RETRY_AFTER)

    def _log_once(self, problem: str) -> None:
        if problem not in self._logged:
            self._logged.add(problem)
            log.error("%s", problem)
