"""The log line of each run."""

from __future__ import annotations

import logging
from collections.abc import Callable

from ..core.logs import get_logger
from . import sentry
from .outcome import COMPLETED, Outcome
from .run import Run

log = get_logger("queuety_async.jobs")

bulk_writer: Callable[[Run, float], bool] | None = None
"""The worker command sets this. It writes the line of a completed run with no record, or else returns false."""


def log_outcome(run: Run, outcome: Outcome, seconds: float, trace: str) -> None:
    """Whatever differs from run to run is an argument of the message, so that error trackers can group by it."""
    is_plain = outcome is COMPLETED or (outcome.kind == "completed" and not outcome.reason)
    if is_plain and bulk_writer and bulk_writer(run, seconds):
        return
    level = logging.INFO if is_plain else _level_of(outcome)
    if outcome.error is not None:
        sentry.report(outcome.error, level)
    if not log.logger.isEnabledFor(level):
        return
    detail = f": {outcome.reason or outcome.gate}" if outcome.reason or outcome.gate else ""
    if outcome.delay is not None:
        detail += f"; runs again in {outcome.delay:.3g} s"
    log.with_fields(
        level,
        f"%s #%d (attempt %d) {outcome.kind} in %.1f ms%s",
        (run.name, run.id, run.attempt, seconds * 1000, detail),
        {
            "job_name": run.name,
            "job_id": run.id,
            "queue": run.queue,
            "attempt": run.attempt,
            "outcome": outcome.kind,
            "duration": seconds,
        },
        outcome.error,
        trace,
    )


def _level_of(outcome: Outcome) -> int:
    if outcome.error is not None:
        return logging.ERROR if outcome.kind == "buried" else logging.WARNING
    if outcome.kind == "completed":
        return logging.ERROR  # Its result could not be stored.
    # A backlog may be parked by the million, and each job shows what it waits for.
    return logging.DEBUG if outcome.kind == "waiting" else logging.INFO
