"""`JobFilter`: which jobs to list, count, group, retry or cancel."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from ..core.checks import MAX_COUNT, MAX_ID, Duration, flag_of, key_of, name_of, printable, seconds_of, whole_number
from ..core.info import Status
from .patterns import field_pattern, is_condition, text_pattern

MAX_TEXT = 1000
UNFINISHED = tuple(status for status in Status if not status.is_final)
RETRYABLE = (Status.BURIED, Status.CANCELLED, Status.SKIPPED)

# How each condition reads after the word "jobs".
_PHRASES = {
    "name": "named “{}”",
    "name_contains": "with “{}” in the name",
    "queue": "in the queue “{}”",
    "flow": "of chain or batch {}",
    "tenant": "of the tenant “{}”",
    "no_tenant": "with no tenant",
    "order_key": "with the order key “{}”",
    "limit_key": "waiting at “{}”",
    "limit_kind": "at a {}",
    "worker": "running on worker {}",
    "text": "matching “{}”",
    "where": "where {}",
    "error": "with “{}” in the error",
    "error_type": "that failed with {}",
    "error_place": "raised at {}",
    "since": "since {:%Y-%m-%d %H:%M:%S} UTC",
    "until": "before {:%Y-%m-%d %H:%M:%S} UTC",
    "older_than": "older than {:,.10g} s",
}


@dataclass(frozen=True, kw_only=True)
class JobFilter:
    """A job matches if it meets every condition that is given. A bad one raises `ValueError` or `TypeError`."""

    status: str | Sequence[str] | None = None
    """One status or several. `"unfinished"` stands for pending, waiting and processing."""
    queue: str | None = None
    name: str | None = None
    """The whole name of the job's class."""
    name_contains: str | None = None
    """A part of that name, in any case."""
    text: str | None = None
    """A part, in any case, of the payload, name, tenant, order key or last error. `"#12"` is the job with that id."""
    where: str | Sequence[str] | None = None
    """One `FIELD=VALUE` or several, for fields at any depth of the payload. `4711` is that number or that text."""
    tenant: str | None = None
    no_tenant: bool | None = None
    """If true, only the jobs that have none."""
    order_key: str | None = None
    flow: int | None = None
    """The id of a chain or batch, whose callbacks are not among its jobs."""
    limit_key: str | None = None
    """The key of the limit or lock that the job waits at."""
    limit_kind: str | None = None
    """That limit's middleware, such as `"RateLimited"`, if several have the key."""
    worker: int | None = None
    """The id of the worker that is running the job."""
    error: str | None = None
    """A part of the last error, in any case. With any error condition, completed jobs match only if `status` asks."""
    error_type: str | None = None
    error_place: str | None = None
    """With `name` and `error_type`, this selects an `ErrorGroup`."""
    since: datetime | None = None
    """A job's time is when it finished or, if it has not, when it was dispatched."""
    until: datetime | None = None
    older_than: Duration | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, _checked(name, value))
        if self.limit_kind and not self.limit_key:
            raise ValueError("a limit's kind needs its key too")
        if self.tenant and self.no_tenant:
            raise ValueError("give a tenant or no_tenant, and not both")
        if self.since and self.until and self.since > self.until:
            raise ValueError("since must not be later than until")

    def given(self) -> dict[str, Any]:
        """The conditions that it has, by name."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}

    @property
    def statuses(self) -> tuple[Status, ...]:
        """Those that a match can have."""
        default = [status for status in Status if status != Status.COMPLETED or not self.is_about_errors]
        implied = [Status.WAITING] if self.limit_key else []
        implied += [Status.PROCESSING] if self.worker is not None else []
        return tuple(Status(each) for each in self.status or default if all(each == it for it in implied))

    @property
    def is_about_errors(self) -> bool:
        return bool(self.error or self.error_type or self.error_place)

    @property
    def reads_payloads(self) -> bool:
        return bool(self.text or self.where)

    @property
    def has_totals(self) -> bool:
        """Whether the queues' counts are enough to count its matches."""
        return self.given().keys() <= {"status", "queue"}

    def to_retry(self) -> JobFilter:
        """What retrying its matches takes: the buried ones, unless it asks for cancelled or skipped ones."""
        return self._among(RETRYABLE, [Status.BURIED], "only buried, cancelled and skipped jobs can be retried")

    def to_cancel(self) -> JobFilter:
        """What cancelling its matches takes: the unfinished ones."""
        return self._among(UNFINISHED, UNFINISHED, "only pending, waiting and processing jobs can be cancelled")

    def phrases(self) -> list[tuple[str, Any, str]]:
        """Each condition but the status: its name, its value, and how it reads."""
        given = self.given()
        return [
            (name, value, printable(phrase.format(value), 300))
            for name, phrase in _PHRASES.items()
            if name in given
            for value in (given[name] if name == "where" else [given[name]])
        ]

    def describe(self, count: int) -> str:
        """Such as `2 buried jobs named “invoice”, in the queue “billing”`."""
        statuses = ", ".join(self.status or ()).replace(", ".join(UNFINISHED), "unfinished")
        statuses = " or ".join(statuses.rsplit(", ", 1))
        conditions = ", ".join(words for *_, words in self.phrases())
        return " ".join(filter(None, [f"{count:,}", statuses, "job" if count == 1 else "jobs", conditions]))

    def encode(self, *, only_failed: bool = False, only_retryable: bool = False, as_of: datetime | None = None) -> str:
        """The JSON of the `job_filter` in sql/filters.sql. With `as_of`, jobs whose time is later are left out."""
        id = id_in(self.text) if self.text and self.text.startswith("#") else None
        words = self.text if id is None else None
        key = self.limit_key
        conditions = self.given() | {
            "live_statuses": [status for status in self.statuses if not status.is_final],
            "final_statuses": [status for status in self.statuses if status.is_final],
            "id": id,
            "tenant": "" if self.no_tenant else self.tenant,
            "name_part": self.name_contains and text_pattern(self.name_contains),
            "words": words and text_pattern(words),
            "words_as_field": field_pattern([words]) if words and is_condition(words) else None,
            "fields": self.where and field_pattern(self.where),
            "error": self.error and text_pattern(self.error),
            "limit_keys": key and [printable(key, MAX_COUNT), printable(key, 300)],  # A long key is stored cut short.
            "only_failed": only_failed or self.is_about_errors,
            "only_retryable": only_retryable,
            "as_of": as_of,
        }
        unread = "text", "where", "name_contains", "limit_key"  # These may hold a NUL, which jsonb refuses.
        return msgspec.json.encode({name: value for name, value in conditions.items() if name not in unread}).decode()

    def _among(self, allowed: Sequence[Status], default: Sequence[Status], rule: str) -> JobFilter:
        statuses = [status for status in self.status or default if status in allowed]
        if not statuses:
            raise ValueError(f"{rule}, not {' or '.join(self.status or ())} ones")
        return replace(self, status=statuses)


def filter_of(matching: JobFilter | None, conditions: dict[str, Any]) -> JobFilter:
    """Methods take a filter, its conditions as keywords, or both."""
    if matching is not None and not isinstance(matching, JobFilter):
        raise TypeError(f"expected a JobFilter, or conditions as keywords, not {matching!r}")
    return replace(matching or JobFilter(), **conditions)


def id_in(text: str | None) -> int | None:
    """The job id that text such as `12` or `#12` may stand for."""
    match = re.fullmatch(r"#?([0-9]{1,18})", text or "")
    return int(match[1]) if match else None


def _checked(name: str, value: Any) -> Any:
    match name:
        case "status":
            return _statuses(_several(value)) or None
        case "where":
            field_pattern(conditions := tuple(_text(name, each) for each in _several(value)))
            return conditions or None
        case "text" | "error" | "name_contains":
            return _text(name, value)
        case "no_tenant":
            return flag_of(name, value) or None
        case "limit_key":
            return key_of(name, value)
        case "error_type" | "error_place":
            return printable(key_of(name, value), MAX_COUNT)
        case "flow" | "worker":
            return whole_number(name, value, 0, MAX_ID)
        case "since" | "until":
            return _moment(name, value)
        case "older_than":
            return seconds_of(name, value, allow_zero=True)
    return name_of(name, value)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _statuses(names: Iterable[str]) -> tuple[Status, ...]:
    chosen: set[Status] = set()
    for name in names:
        if name not in [*Status, "unfinished"]:
            raise ValueError(f"there is no status {name!r}: choose from {', '.join(Status)} or unfinished")
        chosen.update(UNFINISHED if name == "unfinished" else [Status(name)])
    return tuple(status for status in Status if status in chosen)


def _text(name: str, value: str) -> str:
    if len(key_of(name, value)) > MAX_TEXT:
        raise ValueError(f"{name} must be at most {MAX_TEXT:,} characters, not {len(value):,}")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{name} must be valid Unicode, and '{printable(value, 100)}' is not")
    return value


def _moment(name: str, value: datetime) -> datetime:
    if not isinstance(value, datetime):
        raise TypeError(f"{name} must be a datetime, not {value!r}")
    if value.utcoffset() is None:
        raise ValueError(f"{name} must have a time zone, as datetime.now(UTC) does")
    if not 1000 <= value.year < 9999:
        raise ValueError(f"{name} must be in a year from 1000 to 9998, not {value.year}")
    return value.astimezone(UTC)
