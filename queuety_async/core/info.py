"""What can be read about a job."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

import msgspec

from .payload import decode


class Status(StrEnum):
    """Where a job is in its life."""

    PENDING = "pending"
    WAITING = "waiting"
    PROCESSING = "processing"
    COMPLETED = "completed"
    SKIPPED = "skipped"
    BURIED = "buried"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (Status.PENDING, Status.WAITING, Status.PROCESSING)


@dataclass(frozen=True)
class AttemptError:
    """The exception that ended one attempt."""

    attempt: int
    at: datetime
    type: str
    message: str
    traceback: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True)
class Progress:
    """What a job last passed to `current_job().progress()`."""

    done: float
    total: float | None = None
    message: str | None = None


@dataclass(frozen=True)
class StepInfo:
    """A step that has finished, or that waits for something."""

    name: str
    kind: str
    """`"run"`, `"sleep"`, `"signal"` or `"children"`."""
    status: str
    """`"waiting"`, `"done"` or `"timed out"`."""
    started_at: datetime
    finished_at: datetime | None
    due_at: datetime | None
    """When its sleep or its timeout ends."""
    children: list[int]
    """The ids of the jobs that it dispatched."""
    children_ended: int


@dataclass(frozen=True)
class JobInfo:
    """A job as the database saw it at one moment. `payload` and `result` are plain JSON values."""

    id: int
    name: str
    queue: str
    status: Status
    priority: int
    attempts: int
    max_attempts: int
    payload: dict[str, Any]
    result: Any
    reason: str | None
    errors: list[AttemptError]
    progress: Progress | None
    worker: int | None
    created_at: datetime
    run_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    tenant: str | None
    in_order: str | None
    deferrals: int
    """How many runs have ended by deferring the job. While it waits out a deferral, `reason` says why."""
    retry_for: float | None
    expires_at: datetime | None
    steps: list[StepInfo] = field(default_factory=list)
    """Its steps, in the order in which they began."""
    parent: int | None = None
    """The id of the job that dispatched this one in a step."""

    @classmethod
    def from_row(cls, row: Any) -> JobInfo:
        fields = dict(row)
        for name in ("payload", "result", "errors", "progress", "steps"):
            fields[name] = fields[name] and decode(Any, fields[name])
        return msgspec.convert(fields, cls)
