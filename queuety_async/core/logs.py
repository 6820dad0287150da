"""The package's loggers. Users' handlers, filters and record factories may raise, and that must stop no work."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


class SafeLogger(logging.LoggerAdapter[logging.Logger]):
    """What logging itself raises is printed, as the standard handlers do with their own errors."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        try:
            self.logger.log(level, msg, *args, stacklevel=2, **options)
        except Exception:
            _print_error()

    def with_fields(
        self,
        level: int,
        template: str,
        args: tuple[object, ...],
        fields: Mapping[str, object],
        error: BaseException | None = None,
        trace: str = "",
    ) -> None:
        """Log a record with these attributes, which replace any that a record factory has set.

        Formatters show `trace` as the traceback of `error`, whose own text may not be safe to print.
        """
        logger = self.logger
        try:
            # The record is made by hand, since log() would walk the stack for a line number that is always the same.
            exc_info = None if error is None else (type(error), error, error.__traceback__)
            record = logger.makeRecord(logger.name, level, __file__, 0, template, args, exc_info)
            record.exc_text = trace or None
            vars(record).update(fields)
            logger.handle(record)
        except Exception:
            _print_error()


def _print_error() -> None:
    with suppress(OSError, ValueError):  # Standard error may be closed, or a broken pipe.
        traceback.print_exc()


def get_logger(name: str) -> SafeLogger:
    return SafeLogger(logging.getLogger(name))
