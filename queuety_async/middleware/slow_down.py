"""Recognises an API's request to slow down, in the errors of HTTP clients, none of which is imported here."""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from ..core.checks import MAX_SECONDS
from ..core.errors import Bury, SlowDown, leaves

MAX_CAUSES = 10


def slow_down_in(error: BaseException) -> SlowDown | None:
    """The longest request to slow down that `error` is, holds as a group, or was raised from."""
    requests = [request for cause in _causes(error) if (request := _request_of(cause))]
    return max(requests, key=lambda request: request.retry_after or 0, default=None)


def slow_down_for(status: object, headers: Any) -> SlowDown | None:
    """The request that an HTTP response makes: a 429 is one, and so is a 503 with Retry-After."""
    if status not in (429, 503):
        return None
    # Some clients give their headers as a plain dict, whose keys may be in any case.
    fields = {str(name).lower(): value for name, value in headers.items()} if hasattr(headers, "items") else {}
    if status == 503 and "retry-after" not in fields:
        return None
    return SlowDown(_seconds_in(str(fields.get("retry-after", ""))))


def _causes(error: BaseException, depth: int = 0) -> Iterator[BaseException]:
    """A burial is its job's own decision, whatever caused it."""
    for leaf in leaves(error):
        if not isinstance(leaf, Bury):
            yield leaf
            if leaf.__cause__ is not None and depth < MAX_CAUSES:
                yield from _causes(leaf.__cause__, depth + 1)


def _request_of(error: BaseException) -> SlowDown | None:
    """httpx, requests and their SDKs keep a `response`. aiohttp and urllib put its parts on the error itself."""
    if isinstance(error, SlowDown):
        return error
    for source in getattr(error, "response", None), error:
        for name in "status_code", "status", "http_status":
            if request := slow_down_for(getattr(source, name, None), getattr(source, "headers", None)):
                return request
    return None


def _seconds_in(retry_after: str) -> float | None:
    """Retry-After is a number of seconds or an HTTP date. One that makes no sense counts as none."""
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            moment = parsedate_to_datetime(retry_after)
        except (ValueError, OverflowError):
            return None
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return None if math.isnan(seconds) or seconds <= 0 else min(seconds, MAX_SECONDS)
