"""What a worker sends to work() and poll(), and what it reads back. Only this module knows their forms."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from ..limits.wire import Answer as Answer
from ..limits.wire import LimitsArguments
from ..postgres.arrays import array_text


class FinishedRuns(NamedTuple):
    """The runs whose jobs have ended. Here and below, numbers go as `array_text`, and an array of nulls is left out."""

    ids: str
    claims: str
    statuses: list[str] | None = None
    results: list[str | None] | None = None
    reasons: list[str | None] | None = None
    errors: list[str | None] | None = None


class RequeuedRuns(NamedTuple):
    """The runs whose jobs go back, to a lane or to a line."""

    ids: str
    claims: str
    kinds: list[str]
    delays: list[float | None] | None
    reasons: list[str | None] | None
    errors: list[str | None] | None
    lines: str | None
    stacks: str | None
    costs: list[str | None] | None


class WorkArguments(LimitsArguments, kw_only=True):
    """The arguments of work(), which are passed by name."""

    worker: int | None = None
    generation: int = 0
    classes: list[str] | None = None
    served: list[str] | None = None
    progress: str | None = None
    lead: float = 0
    checkpoints: tuple[Any, ...] | None = None
    finished: FinishedRuns | None = None
    requeued: RequeuedRuns | None = None
    # The claim.
    lanes: str | None = None
    wanted: int = 0
    wanted_from_lines: int = 0
    may_run_suspect: bool = False
    look_for_suspect: bool = False

    @property
    def parks_jobs(self) -> bool:
        return self.requeued is not None and self.requeued.lines is not None

    def halves(self) -> tuple[WorkArguments, WorkArguments]:
        """The claim from the lanes, and the rest, as two statements that can run side by side."""
        claim = WorkArguments(lanes=self.lanes, wanted=self.wanted)
        return claim, msgspec.structs.replace(self, lanes=None, wanted=0, wanted_from_lines=0)


class Head(NamedTuple):
    """The first job of a lane that may be unclaimed. `run_at` is in microseconds, by the server's clock."""

    queue: str
    priority: int
    tenant: str
    run_at: int
    id: int


class LaneClaim(msgspec.Struct, gc=False):
    """A lane, the cursor from which to claim in it, and the most jobs to take."""

    queue: str
    priority: int
    tenant: str
    run_at: int
    id: int
    quota: int


class Details(msgspec.Struct, frozen=True, gc=False):
    """What few jobs have. The two times are seconds from the claim."""

    losses: int = 0
    is_suspect: bool = False
    deferrals: int = 0
    excused: int = 0
    deferred: bool = False
    trace: str | None = None
    context: str | None = None
    line: int | None = None
    stack: int | None = None
    cancel_reason: str | None = None
    expires_in: float | None = None
    retry_in: float | None = None
    retry_for: float | None = None
    has_steps: bool = False
    kept_locks: tuple[tuple[int, str, str], ...] = ()
    """The id, kind and key of each lock that the job has kept from an earlier run."""


class Checkpoint(msgspec.Struct, gc=False):
    """A step to store. `seconds` is how long it took if its kind is "run", and else how long it may wait."""

    job: int
    claim: int
    name: str
    kind: str
    result: str | None
    seconds: float | None


class WaitState(NamedTuple):
    """How a step that waits for something stands."""

    status: str
    result: str | None
    due_in: float | None


class CheckpointAnswer(msgspec.Struct):
    """Checkpoints are named by their positions, from 1. With an `error`, none was stored."""

    refused: list[int] | None = None
    waits: dict[int, WaitState] = {}
    error: str | None = None
    sqlstate: str | None = None


def checkpoint_columns(checkpoints: list[Checkpoint]) -> tuple[Any, ...]:
    jobs, claims, names, kinds, results, seconds = map(
        list, zip(*map(msgspec.structs.astuple, checkpoints), strict=True)
    )
    return array_text(jobs), array_text(claims), names, kinds, results, array_text(seconds)


NO_DETAILS = Details()

Claimed = tuple[int, int, str, str, int, str, str, int, int, float, bool, str | None]
"""A job's id, claim, name, queue, priority, tenant, payload, attempt, max_attempts, wait, order flag and details."""

read_heads = msgspec.json.Decoder(list[Head]).decode
read_details = msgspec.json.Decoder(Details).decode
read_checkpoint_answer = msgspec.json.Decoder(CheckpointAnswer).decode
read_offers = msgspec.json.Decoder(list[tuple[str, int, str]]).decode
read_offer = msgspec.json.Decoder(tuple[str, int]).decode


def claimed_jobs(answer: Answer) -> list[Claimed]:
    """They are in the order in which they are to start."""
    columns = answer["runs"]
    if not (columns and columns["ids"]):
        return []
    positions = {id: position for position, id in enumerate(answer["start_order"])}
    return sorted(zip(*columns, strict=True), key=lambda job: positions[job[0]])


def served_lanes(answer: Answer) -> set[tuple[str, int, str]]:
    columns = answer["runs"]
    if not (columns and columns["ids"]):
        return set()
    return set(zip(columns["queues"], columns["priorities"], columns["tenants"], strict=True))
