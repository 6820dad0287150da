"""What can be read about schedules."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from ..client.ref import Source
from ..core.checks import name_of, printable, whole_number
from ..core.info import Status
from ..core.payload import decode
from .rules import timezone_in, zone_of


@dataclass(frozen=True)
class ScheduleInfo:
    """One rule of a schedule. The job and the last run belong to the name, and so outlast a change of rule."""

    name: str
    rule: str
    job: str
    queue: str
    next_run: datetime
    last_run: datetime | None
    last_job: int | None
    seen_at: datetime
    """When it was last declared or put."""
    active: bool
    """Whether it will run: it is not paused, and is stored or declared by a running worker."""
    stored: bool
    paused: bool
    payload: dict[str, Any] | None
    """The job's fields, as plain JSON values. It is None from an upgrade until a worker declares the schedule."""
    timezone: str | None
    last_status: Status | None
    """The status of `last_job`, until that is pruned."""
    left_out: bool
    """Whether the last tick stored no job, because of `unique`. `last_job` is then the unfinished twin."""
    error: str | None
    """Why the tick that is due could not be dispatched. It is tried again twice a second."""
    last_reason: str | None = None
    """The error of `last_job` if that has failed, and else why it waits or did not complete."""
    problem: Literal["stopped", "failing", "late", "held up", "buried"] | None = None
    """It has `stopped` if no running worker declares it, is `failing` if it has an `error`, and is `late` if no worker
    has dispatched a tick that was due 30 s ago. It is `held up` while an unfinished twin has its ticks left out, and
    `buried` if its last job was. A paused schedule has no problem."""

    @property
    def local_next_run(self) -> datetime:
        """`next_run` in the schedule's time zone, or in UTC if it has none that this system knows."""
        try:
            return self.next_run.astimezone(zone_of(self.timezone or "UTC"))
        except ValueError:
            return self.next_run.astimezone(UTC)

    @property
    def explanation(self) -> str | None:
        """Its `problem` in words."""
        because = f": {self.last_reason}" if self.last_reason else ""
        return {
            "stopped": "no running worker declares it",
            "failing": f"its job cannot be dispatched: {self.error}",
            "late": "no worker has dispatched the tick that is due",
            "held up": f"its ticks are left out while job {self.last_job} is still {self.last_status}{because}",
            "buried": f"its last job was buried{because}",
        }.get(self.problem or "")


async def list_schedules(
    app: Source, *, after: str | None = None, limit: int | None = None, search: str = "", troubled: bool = False
) -> list[ScheduleInfo]:
    """The schedules of every app on this schema: the active ones first, and by their next run.

    `limit` takes that many schedules in order of name. For the next page, pass the greatest name as `after`.
    `search` is any part of a schedule's name or its job's, and `troubled` takes only those that have a `problem`.
    """
    # No name has a control character, so this is less than every name that is greater than `after`.
    first = "" if after is None else name_of("after", after) + "\x01"
    most = None if limit is None else whole_number("limit", limit)
    ((names,),) = await app.db.fetch("find_schedules", first, printable(search), troubled, most)
    return await read_schedules(app, names)


async def read_schedules(app: Source, names: list[str]) -> list[ScheduleInfo]:
    return [_info_of(row) for row in await app.db.fetch("read_schedules", names)]


def _info_of(row: Any) -> ScheduleInfo:
    payload = row["payload"] and decode(Any, row["payload"])
    return msgspec.convert({**row, "payload": payload, "timezone": timezone_in(row["rule"])}, ScheduleInfo)
