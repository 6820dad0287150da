"""The options of a job: those that its class declares, and those that one dispatch gives."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime, timedelta
from string import Formatter
from typing import Any, TypedDict

from .checks import MAX_SECONDS, Duration, flag_of, name_of, priority_of, seconds_of, whole_number

DEFAULT_ATTEMPTS = 3
MAX_BACKOFF = 3600

Backoff = Duration | Sequence[Duration] | Callable[[int], Duration]


class SharedOptions(TypedDict, total=False):
    """What can be given as a class keyword, and overridden wherever a job is dispatched."""

    queue: str | None
    priority: int | None
    max_attempts: int | None
    tenant: str | None
    in_order: str | None
    block_on_burial: bool | None
    retry_for: Duration | None
    expires: Duration | datetime | None


class ClassOptions(SharedOptions, total=False):
    """The keywords of a `Job` subclass."""

    name: str | None
    backoff: Backoff | None


class StartOptions(SharedOptions, total=False):
    """The keywords of a chain's or a batch's `dispatch`. They mean what they do for a job."""

    delay: Duration | None
    at: datetime | None
    connection: Any


class DispatchOptions(StartOptions, total=False):
    """The keywords of `dispatch`. Durations are seconds or a `timedelta`."""

    unique: bool | str | None
    debounce: Duration | None
    max_wait: Duration | None


@dataclasses.dataclass(frozen=True, slots=True)
class JobOptions:
    """A class's keywords, checked. `tenant` and `in_order` are templates over its fields."""

    name: str = ""
    queue: str = "default"
    priority: int = 0
    max_attempts: int | None = None
    backoff: Callable[[int], Duration] | None = None
    tenant: str | None = None
    in_order: str | None = None
    block_on_burial: bool = True
    retry_for: float | None = None
    expires: float | datetime | None = None

    def retry_delay(self, attempt: int) -> float:
        if self.backoff is None:
            return min(2.0 ** min(attempt, 20), MAX_BACKOFF) * random.uniform(0.75, 1)
        return seconds_of("backoff", self.backoff(attempt), allow_zero=True)

    def inherited_by(self, given: ClassOptions, fields: Collection[str]) -> JobOptions:
        """The options of a subclass that has these keywords and fields. Raises `TypeError` or `ValueError`."""
        options = dataclasses.replace(self, **checked(given))
        for option, template in ("tenant", options.tenant), ("in_order", options.in_order):
            if template is not None:
                _check_template(option, template, fields)
        return options


def checked(given: SharedOptions) -> dict[str, Any]:
    """Those of the given options that are fields of `JobOptions` and are not None, in the form that it keeps."""
    return {name: _CHECKS[name](name, value) for name, value in given.items() if name in _CHECKS and value is not None}


def aware_time(name: str, value: datetime) -> datetime:
    if not isinstance(value, datetime):
        raise TypeError(f"{name} must be a datetime, not {value!r}")
    if value.utcoffset() is None:
        raise ValueError(f"{name} must have a time zone, as datetime.now(UTC) has; a naive datetime is ambiguous")
    if value.timestamp() > datetime.now().timestamp() + MAX_SECONDS:
        raise ValueError(f"{name} must be within 100 years, not {value}")
    return value


def _expiry(name: str, value: Duration | datetime) -> float | datetime:
    if not isinstance(value, int | float | timedelta | datetime):
        raise TypeError(f"{name} must be a number of seconds, a timedelta or a datetime, not {value!r}")
    return aware_time(name, value) if isinstance(value, datetime) else seconds_of(name, value)


def _backoff(name: str, backoff: Backoff) -> Callable[[int], Duration]:
    if callable(backoff):
        return backoff
    given = backoff if isinstance(backoff, Sequence) and not isinstance(backoff, str) else [backoff]
    steps = [seconds_of(name, step, allow_zero=True) for step in given]
    if not steps:
        raise ValueError(f"{name} must not be an empty list")
    return lambda attempt: steps[min(attempt, len(steps)) - 1]


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "name": name_of,
    "queue": name_of,
    "priority": lambda _name, value: priority_of(value),
    "max_attempts": whole_number,
    "backoff": _backoff,
    "tenant": name_of,
    "in_order": name_of,
    "block_on_burial": flag_of,
    "retry_for": seconds_of,
    "expires": _expiry,
}


def _placeholders(template: str) -> Iterator[tuple[str, str | None]]:
    """Each field and its conversion, including those inside a format spec, as in `{number:{width}}`."""
    for _, field, spec, conversion in Formatter().parse(template):
        if field is not None:
            yield field, conversion
            yield from _placeholders(spec or "")


def _check_template(option: str, template: str, fields: Collection[str]) -> None:
    try:
        parts = list(_placeholders(template))
    except ValueError as error:
        raise ValueError(f"{option}={template!r} is not a valid template: {error}") from None
    for field, conversion in parts:
        if field.partition(".")[0].partition("[")[0] not in fields:
            raise ValueError(
                f"{option}={template!r} names {{{field}}}, which is not a field of the job: "
                f"its fields are {', '.join(fields) or 'none'}"
            )
        if conversion not in (None, "r", "s", "a"):
            raise ValueError(f"{option}={template!r} is not a valid template: there is no conversion !{conversion}")
