"""Jobs that recur. Every worker ticks its app's schedules, and the database lets one dispatch each tick."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from time import monotonic
from typing import TypedDict
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from ..client.ref import Source
from ..client.rows import Columns, Options, Row
from ..core.checks import Duration, key_of, known_options, name_of, seconds_of
from ..core.errors import ConfigurationError
from ..core.job import Job
from ..core.options import DispatchOptions
from ..core.payload import fingerprint
from ..core.service import Service
from ..postgres.database import Database

DECLARE_EVERY = 10
INACTIVE_AFTER = 3 * DECLARE_EVERY
FORGET_AFTER = 7 * 86_400
# Also a new worker's wait before it first forgets any, so that after downtime other apps can come back first.
FORGET_EVERY = 3600
SHORTEST_INTERVAL = 0.01

_EPOCH = datetime.fromtimestamp(0, UTC)
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class ScheduleOptions(TypedDict, total=False):
    """The keywords of `Queuety.schedule`. `every` is seconds or a `timedelta`."""

    cron: str | None
    timezone: str | ZoneInfo | None
    every: Duration | None
    name: str | None
    queue: str | None
    priority: int | None
    max_attempts: int | None
    unique: bool | str | None


@dataclass(frozen=True)
class ScheduleInfo:
    """A schedule as workers last declared it. It is `active`, and will run, only while some worker does."""

    name: str
    rule: str
    job: str
    queue: str
    next_run: datetime
    last_run: datetime | None
    last_job: int | None
    seen_at: datetime
    active: bool


class Every:
    """Ticks at the multiples of an interval since 1970, so a restart moves no tick."""

    def __init__(self, every: Duration) -> None:
        seconds = seconds_of("every", every)
        if seconds < SHORTEST_INTERVAL:
            raise ValueError(f"every must be at least {SHORTEST_INTERVAL} seconds, not {every!r}")
        self._step = timedelta(seconds=seconds)
        self.text = f"every {seconds:.15g} s"

    def after(self, moment: datetime) -> datetime:
        return moment + self._step - (moment - _EPOCH) % self._step


class Cron:
    """Ticks as Debian's cron does, which runs a job with a fixed time once on the day of a clock change."""

    def __init__(self, expression: str, timezone: str | ZoneInfo) -> None:
        try:
            from cronsim import CronSim, CronSimError
        except ImportError:
            raise ConfigurationError('cron= needs the cron extra: pip install ".[cron]" in the clone') from None
        fields = _ALIASES.get(key_of("cron", expression).strip(), expression).split()
        if len(fields) != 5:
            raise ValueError(
                f"cron must have five fields (minute, hour, day, month, weekday) or be one of {', '.join(_ALIASES)}, "
                f"not {expression!r}; for seconds, use every="
            )
        self._ticks = CronSim
        self._expression = " ".join(fields)
        self._zone = _zone_of(timezone)
        self.text = f"{self._expression} {self._zone}"
        try:
            self.after(datetime.now(UTC))
        except (CronSimError, ValueError) as error:
            raise ValueError(f"cron {expression!r} is not valid: {str(error).lower()}") from None
        except StopIteration:
            raise ValueError(f"cron {expression!r} is not valid: no date matches it") from None

    def after(self, moment: datetime) -> datetime:
        ticks = (tick.astimezone(UTC) for tick in self._ticks(self._expression, moment.astimezone(self._zone)))
        # Asked in a repeated hour, cronsim may answer with a time in the first pass of that hour.
        return next(tick for tick in ticks if tick > moment)


def _zone_of(timezone: str | ZoneInfo) -> ZoneInfo:
    try:
        return timezone if isinstance(timezone, ZoneInfo) else ZoneInfo(key_of("timezone", timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"timezone {timezone!r} is not known: use an IANA name such as 'Europe/Helsinki', "
            "and install tzdata if this system has no time zones"
        ) from None


class Schedules:
    """The schedules that one app declares."""

    def __init__(self) -> None:
        self.declared: dict[tuple[str, str], tuple[Every | Cron, Row]] = {}
        """The rule and the job of each, by its name and the rule's text."""
        self._routines: set[Service] = set()

    def add(self, job: Job, options: ScheduleOptions) -> None:
        """The work of `Queuety.schedule`."""
        known_options("schedule", options, ScheduleOptions)
        rule = _rule_of(options)
        queue, given_name = options.get("queue"), options.get("name")
        dispatch = DispatchOptions(
            queue=queue,
            priority=options.get("priority"),
            max_attempts=options.get("max_attempts"),
            unique=options.get("unique"),
        )
        row = Options(dispatch).row(job, None)
        name = _default_name(job, queue) if given_name is None else name_of("name", given_name)
        if any(name == other and (given_name or text == rule.text) for other, text in self.declared):
            raise ValueError(f"the schedule {name!r} is already declared: remove one, or give it another name=")
        self.declared[name, rule.text] = rule, row
        for routine in self._routines:
            routine.wake()

    @asynccontextmanager
    async def running(self, db: Database) -> AsyncIterator[None]:
        """A worker hook. What is overdue is dispatched before the worker starts, so that `drain()` runs it."""
        ticker = _Ticker(db, self)
        await ticker.step()
        routine = Service("dispatching scheduled jobs", ticker.step)
        task = asyncio.create_task(routine.run(), name="queuety-schedules")
        self._routines.add(routine)
        try:
            yield
        finally:
            self._routines.remove(routine)
            task.cancel()
            await asyncio.wait([task])


def _rule_of(options: ScheduleOptions) -> Every | Cron:
    cron, every, timezone = options.get("cron"), options.get("every"), options.get("timezone")
    if cron is not None and every is None:
        return Cron(cron, "UTC" if timezone is None else timezone)
    if every is None or cron is not None:
        raise ValueError('a schedule needs one of cron="0 3 * * *" and every=seconds, and not both')
    if timezone is not None:
        raise ValueError("timezone has no meaning with every=; use cron= for times of day")
    return Every(every)


def _default_name(job: Job, queue: str | None) -> str:
    """Equal in every process, and different for another payload or queue."""
    if not vars(job) and queue is None:
        return job.__job__.name
    return f"{job.__job__.name}#{blake2b(fingerprint([job, queue]), digest_size=6).hexdigest()}"


class _Ticker:
    """One worker's view of when each schedule is next due. Only the database's clock says what time it is."""

    def __init__(self, db: Database, schedules: Schedules) -> None:
        self._db = db
        self._schedules = schedules
        self._next_runs: dict[tuple[str, str], datetime] = {}
        self._declare_at = 0.0
        self._forget_at = monotonic() + FORGET_EVERY

    async def step(self) -> float:
        db, declared = self._db, self._schedules.declared.copy()
        if monotonic() >= self._forget_at:
            self._forget_at = monotonic() + FORGET_EVERY
            await db.fetch("forget_schedules", FORGET_AFTER)
        if not declared:
            return FORGET_EVERY
        ((now,),) = await db.fetch("schedule_clock")
        asked_at = monotonic()
        if asked_at >= self._declare_at or declared.keys() != self._next_runs.keys():
            entries = [
                (*key, row.settings.name, row.settings.queue, rule.after(now)) for key, (rule, row) in declared.items()
            ]
            rows = await db.fetch("declare_schedules", *zip(*entries, strict=True))
            self._next_runs = {(name, text): next_run for name, text, next_run in rows}
            self._declare_at = asked_at + DECLARE_EVERY
        for key, (rule, row) in declared.items():
            if self._next_runs[key] <= now:
                is_unique = row.settings.unique_key is not None
                ((due,),) = await db.fetch("tick", *key, now, rule.after(now), *Columns.of([row]), is_unique)
                self._next_runs[key] = due or rule.after(now)
        next_tick_at = asked_at + (min(self._next_runs.values()) - now).total_seconds()
        return max(min(next_tick_at, self._declare_at) - monotonic(), 0.001)


async def list_schedules(app: Source) -> list[ScheduleInfo]:
    """The schedules of every app on this schema: the active ones first, and by their next run."""
    return [ScheduleInfo(**row) for row in await app.db.fetch("list_schedules", INACTIVE_AFTER)]
