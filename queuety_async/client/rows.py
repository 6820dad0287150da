"""Checks a job and its dispatch options, and makes the row that is stored. Only this module knows its form."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from datetime import datetime
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from ..core.checks import MAX_COUNT, key_of, known_options, name_of, printable, seconds_of
from ..core.job import Job
from ..core.layers import entry_of, layers_of
from ..core.options import DEFAULT_ATTEMPTS, DispatchOptions, JobOptions, aware_time, checked
from ..core.payload import encode_job, fingerprint


class Settings(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """All that is stored with a job besides its payload. Its fields are those of the SQL type of the same name."""

    name: str
    queue: str
    priority: int
    max_attempts: int
    tenant: str | None = None
    order_key: str | None = None
    block_on_burial: bool | None = None
    delay: float | None = None
    at: float | None = None
    retry_for: float | None = None
    expires_in: float | None = None
    expires_at: float | None = None
    trace: str | None = None
    context: str | None = None
    unique_key: str | None = None
    max_wait: float | None = None


class Origin(NamedTuple):
    """What a job takes along from the code that dispatches it: its trace, and the propagated context variables."""

    trace: str | None
    context: str | None


class Row(NamedTuple):
    settings: Settings
    payload: str

    @property
    def is_plain(self) -> bool:
        """Whether it can be stored by enqueue_one(), whose first arguments are its `arguments`."""
        return self.settings.unique_key is None and self.settings.order_key is None

    @property
    def arguments(self) -> tuple[str, str]:
        return _encode(self.settings).decode(), self.payload


class Columns(NamedTuple):
    """The first arguments of enqueue(). Consecutive rows that have the same settings send them once."""

    settings: str
    ends: list[int]
    payloads: list[str]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Columns:
        sets, ends, last = [], [], None
        for number, (settings, _) in enumerate(rows):
            if settings is not last and settings != last:
                sets.append(last := settings)
                ends.append(number)
        return cls(_encode(sets).decode(), [*ends[1:], len(rows)], [row[1] for row in rows])


_encode = msgspec.json.Encoder().encode
_new_row = tuple.__new__


class Options:
    """The keywords of a dispatch, checked once for any number of jobs. Raises `TypeError` or `ValueError`."""

    def __init__(self, given: DispatchOptions) -> None:
        known_options("dispatch", given, DispatchOptions)
        self._overrides = checked(given)
        self._start = _start_of(given)
        self._by_class: dict[type, tuple[Settings, dict[str, str]]] = {}
        unique = given.get("unique")
        self.unique = unique if unique is None or isinstance(unique, bool) else key_of("unique", unique)
        self.connection = given.get("connection")

    def row(self, job: Any, origin: Origin | None) -> Row:
        """Raises `PayloadError` if the job's fields cannot be stored, and `ValueError` if they make a bad key."""
        settings, templates = self._by_class.get(type(job)) or self._settle(job)
        payload = encode_job(job)
        if templates or origin or self.unique:
            own: dict[str, Any] = {field: _fill_in(template, field, job) for field, template in templates.items()}
            if self.unique:
                own["unique_key"] = self._unique_key(job, settings.name)
                if settings.max_wait is not None and not (settings.order_key or "order_key" in own):
                    # A debounced job that follows a running twin must not overtake it, or its retries.
                    own |= {"order_key": f"debounce {own['unique_key']}", "block_on_burial": False}
            if origin:
                own["trace"], own["context"] = origin
            settings = msgspec.structs.replace(settings, **own)
        return _new_row(Row, (settings, payload))

    def _settle(self, job: object) -> tuple[Settings, dict[str, str]]:
        """The settings that all jobs of a class share, and the templates for those that they do not."""
        declared = _dispatchable.get(type(job)) or _check_class(job)
        options = dataclasses.replace(declared, **self._overrides) if self._overrides else declared
        templates = {
            field: template
            for field, option, template in (
                ("tenant", "tenant", declared.tenant),
                ("order_key", "in_order", declared.in_order),
            )
            if template is not None and option not in self._overrides
        }
        expires = options.expires
        settings = Settings(
            options.name,
            options.queue,
            options.priority,
            options.max_attempts or (DEFAULT_ATTEMPTS if options.retry_for is None else MAX_COUNT),
            tenant=options.tenant,
            order_key=options.in_order,
            block_on_burial=None if options.in_order is None else options.block_on_burial,
            retry_for=options.retry_for,
            expires_in=None if isinstance(expires, datetime) else expires,
            expires_at=max(expires.timestamp(), 0) if isinstance(expires, datetime) else None,
            delay=self._start.delay,
            at=self._start.at,
            max_wait=self._start.max_wait,
        )
        self._by_class[type(job)] = settings, templates
        return settings, templates

    def _unique_key(self, job: object, name: str) -> str:
        if isinstance(self.unique, str):
            identity = b"\0" + self.unique.encode("utf-8", "surrogatepass")
        else:
            identity = name.encode() + b"\0" + fingerprint(job)
        return blake2b(identity, digest_size=16).hexdigest()


class _Start(NamedTuple):
    delay: float | None = None
    at: float | None = None
    max_wait: float | None = None


def _start_of(given: DispatchOptions) -> _Start:
    delay, at, debounce, max_wait = given.get("delay"), given.get("at"), given.get("debounce"), given.get("max_wait")
    delay = None if delay is None else seconds_of("delay", delay, allow_zero=True)
    timestamp = None if at is None else max(aware_time("at", at).timestamp(), 0)
    if [delay, at, debounce].count(None) < 2:
        raise ValueError("give only one of delay, at and debounce")
    if debounce is None:
        if max_wait is not None:
            raise ValueError("max_wait has no meaning without debounce")
        return _Start(delay, timestamp)
    if not given.get("unique"):
        raise ValueError('debounce needs unique=True or unique="key", to tell which jobs it merges')
    debounce = seconds_of("debounce", debounce)
    max_wait = 10 * debounce if max_wait is None else seconds_of("max_wait", max_wait)
    return _Start(min(debounce, max_wait), None, max_wait)


def _fill_in(template: str, field: str, job: object) -> str:
    option = "in_order" if field == "order_key" else field
    try:
        return name_of(option, template.format_map(vars(job)))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            printable(f"cannot dispatch {type(job).__qualname__}: {option}={template!r} fails on its fields: {error}")
        ) from None


NO_OPTIONS = Options({})
_dispatchable: dict[type, JobOptions] = {}


def _check_class(job: object) -> JobOptions:
    """Done on the first job of each class, so that a slip shows at dispatch and not in a worker's log."""
    if not isinstance(job, Job) or type(job).handle is Job.handle:
        raise TypeError(f"can only dispatch an instance of a Job subclass that defines handle(), not {job!r}")
    encode_job(job)  # This is first, so that a bad field is named, and not its effect on middleware().
    try:
        for layer in layers_of(job, ()):
            entry_of(layer)
    except (TypeError, ValueError):
        raise
    except Exception:
        pass  # It may need what only a worker has, such as current_job().
    return _dispatchable.setdefault(type(job), job.__job__)
