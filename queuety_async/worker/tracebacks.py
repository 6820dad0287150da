"""Turns exceptions into text that is safe to store and to show, whatever their own code does."""

from __future__ import annotations

import logging
import traceback
from types import TracebackType
from typing import cast

import msgspec

from ..core.checks import printable
from ..core.logs import get_logger

log = get_logger("queuety_async.jobs")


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


def log_error(template: str, subject: object, error: BaseException) -> None:
    """Log an error that a user's hook raised."""
    if log.isEnabledFor(logging.ERROR):
        log.with_fields(logging.ERROR, template, (str(subject),), {}, error, format_error(error))


def stored_error(error: BaseException, attempt: int, trace: str) -> str:
    """The JSON that is kept in a job's `errors`."""
    fields = {"type": printable(type(error).__qualname__), "message": printable(message_of(error), keep="\n\t")}
    return msgspec.json.encode({"attempt": attempt, "traceback": trace, **fields}).decode()
