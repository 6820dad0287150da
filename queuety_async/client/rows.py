"""Checks a job and its dispatch options, and makes the row that is stored."""

from __future__ import annotations

from datetime import datetime
from hashlib import blake2b
from typing import Any

from ..core.checks import MAX_SECONDS, key_of, known_options, name_of, priority_of, seconds_of, whole_number
from ..core.job import Job
from ..core.layers import entry_of, layers_of
from ..core.options import DispatchOptions, JobOptions
from ..core.payload import encode_job, fingerprint

# The arguments of enqueue(): name, queue, priority, max_attempts, delay, at, payload, trace.
# For enqueue_unique() the key and the longest wait follow.
Row = tuple[Any, ...]
AT, PAYLOAD, KEY = 5, 6, 8


class Options:
    """The keywords of a dispatch, checked once for any number of jobs."""

    def __init__(self, given: DispatchOptions) -> None:
        known_options("dispatch", given, DispatchOptions)
        queue, priority, attempts = given.get("queue"), given.get("priority"), given.get("max_attempts")
        delay, at, debounce, max_wait = (
            given.get("delay"),
            given.get("at"),
            given.get("debounce"),
            given.get("max_wait"),
        )
        unique = given.get("unique")
        self.queue = None if queue is None else name_of("queue", queue)
        self.priority = None if priority is None else priority_of(priority)
        self.max_attempts = None if attempts is None else whole_number("max_attempts", attempts)
        self.delay = 0.0 if delay is None else seconds_of("delay", delay, allow_zero=True)
        self.at = None if at is None else _timestamp(at)
        self.unique = unique if unique is None or isinstance(unique, bool) else key_of("unique", unique)
        self.connection = given.get("connection")
        self.max_wait = None
        if [delay, at, debounce].count(None) < 2:
            raise ValueError("give only one of delay, at and debounce")
        if debounce is not None:
            if not unique:
                raise ValueError('debounce needs unique=True or unique="key", to tell which jobs it merges')
            self.delay = seconds_of("debounce", debounce)
            self.max_wait = 10 * self.delay if max_wait is None else seconds_of("max_wait", max_wait)
            self.delay = min(self.delay, self.max_wait)
        elif max_wait is not None:
            raise ValueError("max_wait has no meaning without debounce")

    def row(self, job: object, trace: str | None) -> Row:
        """Raises `PayloadError` if the job's fields cannot be stored."""
        defaults = _dispatchable.get(type(job)) or _check_class(job)
        row = (
            defaults.name,
            self.queue or defaults.queue,
            defaults.priority if self.priority is None else self.priority,
            self.max_attempts or defaults.max_attempts or 3,
            self.delay,
            self.at,
            encode_job(job),
            trace,
        )
        if not self.unique:
            return row
        if self.unique is True:
            identity = defaults.name.encode() + b"\0" + fingerprint(job)
        else:
            identity = b"\0" + self.unique.encode("utf-8", "surrogatepass")
        return (*row, blake2b(identity, digest_size=16).hexdigest(), self.max_wait)


NO_OPTIONS = Options({})
_dispatchable: dict[type, JobOptions] = {}


def _check_class(job: object) -> JobOptions:
    """Done on the first job of each class, so that a slip shows at dispatch and not in a worker's log."""
    if not isinstance(job, Job) or type(job).handle is Job.handle:
        raise TypeError(f"can only dispatch an instance of a Job subclass that defines handle(), not {job!r}")
    encode_job(job)  # First, so that a bad field is named, and not its effect on middleware().
    try:
        for layer in layers_of(job, ()):
            entry_of(layer)
    except (TypeError, ValueError):
        raise
    except Exception:
        pass  # It may need what only a worker has, such as current_job().
    return _dispatchable.setdefault(type(job), job.__job__)


def _timestamp(at: datetime) -> float:
    if not isinstance(at, datetime):
        raise TypeError(f"at must be a datetime, not {at!r}")
    if at.utcoffset() is None:
        raise ValueError("at must have a time zone, as datetime.now(UTC) has; a naive datetime is ambiguous")
    if at.timestamp() > datetime.now().timestamp() + MAX_SECONDS:
        raise ValueError(f"at must be within 100 years, not {at}")
    return max(at.timestamp(), 0)
