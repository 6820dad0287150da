"""The errors that the package raises, and the signals with which a job steers itself."""

from __future__ import annotations

import asyncio

from .checks import Duration, seconds_of
from .outage import Outage


class QueuetyError(Exception):
    """The base of the errors that this package raises."""


class ConfigurationError(QueuetyError):
    """The app, its database or its schema is not set up for what was asked."""


class PayloadError(QueuetyError, TypeError, ValueError):
    """A job's fields cannot be stored as they are, or what was stored no longer fits its class."""


class DatabaseError(QueuetyError):
    """A statement failed, or the database did not answer in time.

    `may_have_committed` is true if the statement was sent and no answer came.
    `sqlstate` is the server's error code, if the server itself refused the statement.
    `outage` is set if the server could not be reached.
    """

    def __init__(
        self,
        message: str,
        *,
        may_have_committed: bool = False,
        sqlstate: str | None = None,
        outage: Outage | None = None,
    ) -> None:
        super().__init__(message)
        self.may_have_committed = may_have_committed
        self.sqlstate = sqlstate
        self.outage = outage


class DispatchError(DatabaseError):
    """A dispatch failed. The job was not stored, unless `may_have_committed` is true."""


class JobNotFound(QueuetyError, LookupError):
    """No job has this id: it was never committed, or has been pruned."""


class JobFinished(QueuetyError):
    """The job has ended, so a signal cannot reach it."""


class NoResult(QueuetyError):
    """The job is over and has no result. `status` and `reason` say why."""

    def __init__(self, message: str, status: str = "", reason: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


class Superseded(QueuetyError):
    """This run no longer owns its job: the job was rescued by another worker, finished or deleted."""


class JobTimeout(QueuetyError, TimeoutError):
    """The job ran past a `Timeout`, or past the worker's `job_timeout`."""


class LockExpired(QueuetyError):
    """The job was still running when its `WithoutOverlapping` lock expired."""


class LimitTimeout(QueuetyError, TimeoutError):
    """`acquire` did not get past its guards within its `timeout`."""


class WorkerLost(QueuetyError):
    """The job's worker died under it too many times in a row."""


class Signal(Exception):
    """Raised by a handler or middleware to steer its job. It is not a failure."""


class Defer(Signal):
    """Run the job again after `seconds`, without spending an attempt."""

    spend_attempt = False

    def __init__(self, seconds: Duration = 0, reason: str | None = None) -> None:
        self.seconds = seconds_of("seconds", seconds, allow_zero=True)
        self.reason = None if reason is None else str(reason)
        super().__init__(self.reason or f"deferred for {self.seconds:g} s")


class ExcusedFailure(Defer):
    """A deferral in place of a failure that was not the job's fault. These are counted apart, to be bounded."""


class Skip(Signal):
    """End the job as `skipped`."""

    def __init__(self, reason: str = "skipped by the job") -> None:
        self.reason = str(reason)
        super().__init__(self.reason)


class Bury(Signal):
    """End the job as `buried`, with no retry. With `raise Bury(…) from error`, that error is the one stored."""

    def __init__(self, reason: str = "buried by the job") -> None:
        self.reason = str(reason)
        super().__init__(self.reason)


class Cancel(Signal):
    """The worker raises this in a job that someone has cancelled."""


class Return(Defer):
    """The worker cannot go on with the job, which goes back to its place in the queue."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, reason)


class SlowDown(Defer):
    """The API has asked for fewer calls, perhaps for `seconds`. No attempt is spent.

    `HonoursRetryAfter` and an adaptive `RateLimited` pass that on to every user of their keys. Without them,
    only this job is deferred.
    """

    def __init__(self, seconds: Duration | None = None) -> None:
        super().__init__(1 if seconds is None else seconds, "the API asked it to slow down")
        self.retry_after = None if seconds is None else self.seconds


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions that a group holds, at any depth, or else `error` alone."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


def deciding(error: BaseException) -> BaseException:
    """What decides a job's outcome, when its tasks have raised a group.

    A burial comes first. Then any failure makes the whole group a failed attempt. Of the rest, the longest
    deferral counts, and a skip only if no task wants the job to run again.
    """
    if not isinstance(error, BaseExceptionGroup):
        return error
    members = leaves(error)
    if burial := next((member for member in members if isinstance(member, Bury)), None):
        return burial
    if any(map(is_failure, members)):
        return error
    return max(members, key=lambda member: member.seconds if isinstance(member, Defer) else -1)


def is_failure(error: BaseException) -> bool:
    """Whether `error` makes a failed attempt, as opposed to a deferral or a skip. A group does if any member does."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_failure, error.exceptions))
    return error.spend_attempt if isinstance(error, Defer) else not isinstance(error, Skip)


def failures_in(error: BaseException, types: tuple[type[BaseException], ...]) -> list[BaseException]:
    """The failures of these types that `error` is, holds as a group, or is the burial for. Cancellation is none."""
    causes = [cause for leaf in leaves(error) for cause in leaves((isinstance(leaf, Bury) and leaf.__cause__) or leaf)]
    return [
        cause
        for cause in causes
        if (isinstance(cause, types) or isinstance(error, types))
        and is_failure(cause)
        and not isinstance(cause, asyncio.CancelledError)
    ]
