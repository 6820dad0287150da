"""What can be read about schedules."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from ..client.ref import Source
from ..core.checks import name_of, whole_number
from ..core.info import Status
from ..core.payload import decode
from .rules import timezone_in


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


async def list_schedules(app: Source, *, after: str | None = None, limit: int | None = None) -> list[ScheduleInfo]:
    """The schedules of every app on this schema: the active ones first, and by their next run.

    `limit` takes that many schedules in order of name. For the next page, pass the greatest name as `after`.
    """
    # No name has a control character, so this is less than every name that is greater than `after`.
    first = "" if after is None else name_of("after", after) + "\x01"
    return await read_schedules(app, first, None, None if limit is None else whole_number("limit", limit))


async def read_schedules(app: Source, first: str, last: str | None, limit: int | None) -> list[ScheduleInfo]:
    """Up to `limit` of the schedules whose names are from `first` to `last`."""
    return [_info_of(row) for row in await app.db.fetch("list_schedules", first, last, limit)]


def _info_of(row: Any) -> ScheduleInfo:
    payload = row["payload"] and decode(Any, row["payload"])
    return msgspec.convert({**row, "payload": payload, "timezone": timezone_in(row["rule"])}, ScheduleInfo)
