"""What becomes of a job after a run. It is decided here alone, outside the middleware."""

from __future__ import annotations

from typing import Literal

import msgspec

from ..core.checks import printable
from ..core.errors import Bury, Cancel, Defer, ExcusedFailure, PayloadError, Return, Skip, deciding, is_failure
from ..core.gates import Gate, Wait
from ..core.job import registry, result_type
from ..core.options import JobOptions
from ..core.payload import encode_value
from .run import Run, Suspend
from .tracebacks import log_error, message_of

Kind = Literal["completed", "skipped", "buried", "cancelled", "failed", "deferred", "waiting", "returned"]
FINAL = frozenset(("completed", "skipped", "buried", "cancelled"))


class Outcome(msgspec.Struct, frozen=True):
    """`kind` is a final status, or else failed (to be retried), deferred, waiting (at `gate`) or returned."""

    kind: Kind
    reason: str | None = None
    result: str | None = None
    error: BaseException | None = None
    delay: float | None = None
    gate: Gate | None = None
    is_suspension: bool = False
    """Whether it waits in the middle of its handler: at `gate`, or else for one of its steps."""
    is_excused: bool = False
    """Whether it is deferred in place of failing."""

    def without_data(self, refusal: str) -> Outcome:
        """The same fate for the job, without what PostgreSQL may have refused to store."""
        if self.is_suspension:
            return self
        if self.kind == "completed":
            return Outcome("completed", self.result and printable(f"its result could not be stored: {refusal}"))
        return Outcome(self.kind, printable(f"its details could not be stored: {refusal}"), delay=self.delay)


COMPLETED = Outcome("completed")


def decide(run: Run, error: BaseException | None) -> Outcome:
    if error is None:
        return COMPLETED if run.result is None else _with_result(run)
    try:
        return _decide(run, deciding(error))
    except Exception as flaw:  # It is in a user's own subclass of a signal.
        return _decide(run, flaw)


def _decide(run: Run, error: BaseException) -> Outcome:
    match error:
        case Wait() if not error.spend_attempt:
            return Outcome("waiting", gate=error.gate)
        case Suspend():
            return Outcome("waiting", error.reason, gate=error.gate, is_suspension=True)
        case Cancel():
            return Outcome("cancelled", printable(str(error)))
        case Return():
            return Outcome("returned", printable(str(error)))
        case Skip():
            return Outcome("skipped", printable(error.reason))
        case Defer() if not is_failure(error):
            # A job that comes back at the end of its retry_for is buried then, without running.
            delay = min(float(error.seconds), max(run.retry_time_left, 0))
            reason = printable(error.reason or f"deferred for {error.seconds:g} s")
            return Outcome("deferred", reason, delay=delay, is_excused=isinstance(error, ExcusedFailure))
        case Bury():
            return Outcome("buried", printable(error.reason), error=error.__cause__ or error)
        case _:
            return _failed(run, error)


def _failed(run: Run, error: BaseException) -> Outcome:
    if run.attempt >= run.max_attempts:
        return Outcome("buried", f"attempt {run.attempt} of {run.max_attempts} failed", error=error)
    if (time_left := run.retry_time_left) <= 0:
        return Outcome("buried", f"attempt {run.attempt} failed, and its retry_for has ended", error=error)
    return Outcome("failed", f"attempt {run.attempt} failed", error=error, delay=min(_retry_delay(run), time_left))


def _with_result(run: Run) -> Outcome:
    try:
        return Outcome("completed", result=encode_value(run.result, result_type(registry[run.name])))
    except BaseException as error:  # The work is done, and must not run again for this.
        cause = str(error) if isinstance(error, PayloadError) else message_of(error)
        return Outcome("completed", printable(f"its result could not be stored: {cause}"))


def _retry_delay(run: Run) -> float:
    try:
        return registry[run.name].__job__.retry_delay(run.attempt)
    except BaseException as error:
        log_error("the backoff of %s failed, so the default applies", run.name, error)
        return JobOptions().retry_delay(run.attempt)
