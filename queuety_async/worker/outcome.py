"""What becomes of a job after a run. It is decided here alone, outside the middleware."""

from __future__ import annotations

import logging
import traceback
from types import TracebackType
from typing import TYPE_CHECKING, Literal, cast

import msgspec

from ..core.checks import printable
from ..core.errors import Bury, Defer, PayloadError, Signal, Skip, is_failure
from ..core.gates import Gate, Wait
from ..core.job import registry
from ..core.options import JobOptions
from ..core.payload import encode_value

if TYPE_CHECKING:
    from .run import Run

log = logging.getLogger("queuety_async.jobs")

Kind = Literal["completed", "skipped", "buried", "cancelled", "failed", "deferred", "waiting", "returned"]
FINAL = frozenset(("completed", "skipped", "buried", "cancelled"))


class Cancel(Signal):
    """Someone cancelled the job."""


class Return(Defer):
    """The worker cannot go on with the job, which goes back to its place in the queue."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, reason)


class Outcome(msgspec.Struct, frozen=True):
    """`kind` is a final status, or else failed (to be retried), deferred, waiting or returned."""

    kind: Kind
    reason: str | None = None
    result: str | None = None
    error: BaseException | None = None
    delay: float | None = None
    gate: Gate | None = None


COMPLETED = Outcome("completed")


def decide(run: Run, error: BaseException | None) -> Outcome:
    try:
        return _decide(run, error)
    except Exception as flaw:  # in a user's own subclass of a signal
        return _decide(run, flaw)


def _decide(run: Run, error: BaseException | None) -> Outcome:
    match error:
        case None:
            return _completed(run)
        case Cancel():
            return Outcome("cancelled", printable(str(error)))
        case Return():
            return Outcome("returned", printable(str(error)))
        case Skip():
            return Outcome("skipped", printable(error.reason))
        case Wait() if not is_failure(error):
            return Outcome("waiting", printable(str(error.reason)), gate=error.gate)
        case Defer() if not is_failure(error):
            return Outcome("deferred", error.reason and printable(error.reason), delay=float(error.seconds))
        case Bury():
            return Outcome("buried", printable(error.reason), error=error.__cause__ or error)
        case _ if run.attempt >= run.max_attempts:
            return Outcome("buried", f"attempt {run.attempt} of {run.max_attempts} failed", error=error)
        case _:
            return Outcome("failed", f"attempt {run.attempt} failed", error=error, delay=_retry_delay(run))


def _completed(run: Run) -> Outcome:
    if run.result is None:
        return COMPLETED
    try:
        return Outcome("completed", result=encode_value(run.result))
    except BaseException as error:  # The work is done, and must not run again for this.
        cause = str(error) if isinstance(error, PayloadError) else message_of(error)
        return Outcome("completed", printable(f"its result could not be stored: {cause}"))


def _retry_delay(run: Run) -> float:
    try:
        return registry[run.name].__job__.retry_delay(run.attempt)
    except BaseException as error:
        log.error("the backoff of %s failed, so the default applies\n%s", run.name, format_error(error))
        return JobOptions().retry_delay(run.attempt)


def message_of(error: BaseException) -> str:
    try:
        return str.__str__(str(error))
    except BaseException:
        return "<its __str__ failed>"


_stacks: dict[tuple[object, ...], list[str]] = {}


def _traceback_lines(error: BaseException) -> list[str]:
    """When an API is down, every job fails at the same lines, and formatting those is most of the cost."""
    if error.__traceback__ is None or error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        return traceback.format_exception(error)
    places, step = [], cast(TracebackType | None, error.__traceback__)
    while step is not None:
        places.append((step.tb_frame.f_code, step.tb_frame.f_code.co_filename, step.tb_lasti))
        step = step.tb_next
    if len(_stacks) > 200:
        _stacks.clear()
    if (key := tuple(places)) not in _stacks:
        _stacks[key] = ["Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__)]
    return _stacks[key] + traceback.format_exception_only(error)


def format_error(error: BaseException) -> str:
    try:
        text = "".join(_traceback_lines(error))
    except BaseException:
        text = f"{type(error).__qualname__}: {message_of(error)}"
    return printable(text.rstrip(), 16_000, keep="\n\t")


def report(run: Run, outcome: Outcome, seconds: float) -> str | None:
    """Log the outcome. If it has an error, return that as it is stored."""
    error, stored, trace = outcome.error, None, ""
    if error is not None:
        level = logging.ERROR if outcome.kind == "buried" else logging.WARNING
        trace = format_error(error)
        fields = {
            "type": printable(type(error).__qualname__),
            "message": printable(message_of(error), keep="\n\t"),
        }
        stored = msgspec.json.encode({"attempt": run.attempt, "traceback": trace, **fields}).decode()
    elif outcome.kind == "completed" and outcome.reason:
        level = logging.ERROR
    else:
        level = logging.INFO
    if log.isEnabledFor(level):
        detail = f": {outcome.reason}" if outcome.reason else ""
        if outcome.delay is not None:
            detail += f"; runs again in {outcome.delay:.3g} s"
        extra = {
            "job_name": run.name,
            "job_id": run.id,
            "queue": run.queue,
            "attempt": run.attempt,
            "outcome": outcome.kind,
            "duration": seconds,
        }
        message = f"{run} {outcome.kind} in {seconds * 1000:.1f} ms{detail}" + (trace and f"\n{trace}")
        # Made by hand, since log.log() would walk the stack for a line number that is always the same.
        log.handle(log.makeRecord(log.name, level, __file__, 0, message, (), None, extra=extra))
    return stored
