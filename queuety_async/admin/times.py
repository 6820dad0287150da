"""Reads the durations and times that an operator types."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta

from ..core.checks import printable, seconds_of


def read_duration(text: str) -> float | None:
    """The seconds in text such as `90`, `15m`, `12h` or `7d`, or None if it is no duration."""
    match = re.fullmatch(r"(\d*\.?\d+) ?([smhd]?)", text)
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86_400}.get(match[2], 1) if match else None


def read_moment(name: str, text: str) -> datetime:
    """An ISO time, in UTC unless it has an offset, or a duration ago. Raises `ValueError`."""
    try:
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    except ValueError:
        if (seconds := read_duration(text)) is None:
            examples = "a time such as 2030-01-31T09:00, or how long ago, such as 15m or 7d"
            raise ValueError(f"{name} must be {examples}, not '{printable(text, 100)}'") from None
        return datetime.now(UTC) - timedelta(seconds=seconds_of(name, seconds, allow_zero=True))
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
