"""Checks on the arguments that users pass, and escaping of the text that they pass."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from datetime import timedelta

Duration = float | timedelta

MAX_SECONDS = 100 * 365 * 86_400
MAX_COUNT = 1_000_000_000
MAX_NAME = 255
MAX_ID = 2**63 - 1

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def seconds_of(name: str, value: Duration, *, allow_zero: bool = False) -> float:
    """Return a duration in seconds, or raise an error that names the argument."""
    if type(value) is int or isinstance(value, float):
        seconds: float = value
    elif isinstance(value, timedelta):
        seconds = value.total_seconds()
    else:
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {value!r}")
    if 0 < seconds <= MAX_SECONDS or (allow_zero and seconds == 0):
        return float(seconds)
    least = "0 or more" if allow_zero else "more than 0"
    raise ValueError(f"{name} must be {least}, and at most 100 years, not {value!r}")


def whole_number(name: str, value: int, low: int = 1, high: int = MAX_COUNT) -> int:
    if type(value) is int and low <= value <= high:
        return value  # Middleware is built anew for every run, so the usual case is kept short.
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, int)):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}, not {value!r}")
    return int(value)


def cost_of(value: float, limit: int | None = None) -> int:
    """A cost is rounded up to a whole number. One over `limit` could never fit, and is refused."""
    if type(value) is int and 0 <= value <= (limit or MAX_COUNT):
        return value
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"cost must be a number, not {value!r}")
        value = math.ceil(value) if math.isfinite(value) and value >= 0 else value
    if not 0 <= value <= MAX_COUNT:
        raise ValueError(f"cost must be from 0 to {MAX_COUNT:,}, not {value!r}")
    if limit is not None and value > limit:
        raise ValueError(f"a cost of {value:,} can never fit a limit of {limit:,}: split the work, or raise the limit")
    return int(value)


def priority_of(value: int) -> int:
    return whole_number("priority", value, -32_768, 32_767)


def flag_of(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def key_of(name: str, value: str) -> str:
    """A key may be any text of any length, since only its hash identifies it."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if not value:
        raise ValueError(f"{name} must not be empty")
    return value


def name_of(name: str, value: str) -> str:
    """A queue's or a job's name is stored and shown as it is, so it is short and printable."""
    if len(key_of(name, value)) > MAX_NAME:
        raise ValueError(f"{name} must be at most {MAX_NAME} characters, not {len(value):,}")
    if _UNPRINTABLE.search(value):
        raise ValueError(f"{name} must not contain control characters or lone surrogates, as {value!r} does")
    return value


def known_options(taker: str, given: Mapping[str, object], options: type) -> None:
    """Check keywords against the `TypedDict` that declares them."""
    known = options.__annotations__
    if unknown := given.keys() - known.keys():
        raise TypeError(f"{taker} has no option {', '.join(unknown)}: the options are {', '.join(known)}")


def exception_types(
    name: str, value: type[BaseException] | tuple[type[BaseException], ...]
) -> tuple[type[BaseException], ...]:
    types = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not types or not all(isinstance(t, type) and issubclass(t, BaseException) for t in types):
        raise TypeError(f"{name} must be one or more exception classes, not {value!r}")
    return types


def printable(text: str, limit: int = 1000, *, keep: str = "") -> str:
    """Make text safe for PostgreSQL, logs and terminals: cut its middle to fit, and escape all but `keep`."""
    if type(text) is not str:
        text = str.__str__(text)  # A subclass, such as Markup, would not encode as JSON.
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)
