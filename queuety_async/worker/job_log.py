"""The log line of each run."""

from __future__ import annotations

import logging

from ..core.logs import get_logger
from .outcome import Outcome
from .run import Run

log = get_logger("queuety_async.jobs")


def log_outcome(run: Run, outcome: Outcome, seconds: float, trace: str) -> None:
    level = _level_of(outcome)
    if not log.logger.isEnabledFor(level):
        return
    detail = f": {outcome.reason or outcome.gate}" if outcome.reason or outcome.gate else ""
    if outcome.delay is not None:
        detail += f"; runs again in {outcome.delay:.3g} s"
    message = f"{run} {outcome.kind} in {seconds * 1000:.1f} ms{detail}" + (trace and f"\n{trace}")
    log.with_fields(
        level,
        message,
        {
            "job_name": run.name,
            "job_id": run.id,
            "queue": run.queue,
            "attempt": run.attempt,
            "outcome": outcome.kind,
            "duration": seconds,
        },
    )


def _level_of(outcome: Outcome) -> int:
    if outcome.error is not None:
        return logging.ERROR if outcome.kind == "buried" else logging.WARNING
    if outcome.kind == "completed":
        return logging.ERROR if outcome.reason else logging.INFO
    # A backlog may be parked by the million, and each job shows what it waits for.
    return logging.DEBUG if outcome.kind == "waiting" else logging.INFO
