"""How a worker process writes its log, to standard error."""

from __future__ import annotations

import asyncio
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, TextIO

from ..core.context import running_job
from ..worker import job_log
from ..worker.run import Run

Completed = tuple[Run, float]

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_quoted = lru_cache(1024)(json.dumps)


def _blank_record() -> logging.LogRecord:
    return logging.LogRecord(job_log.log.logger.name, logging.INFO, __file__, 0, "", (), None)


class TextFormatter(logging.Formatter):
    """What a job logs begins with its name and id."""

    def __init__(self, *, with_pid: bool) -> None:
        start = f"%(asctime)s {'[%(process)d] ' if with_pid else ''}%(levelname)s "
        super().__init__(start + "%(message)s")
        self._in_job = logging.PercentStyle(start + "[%(job_name)s #%(job_id)s] %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = vars(record)
        is_tagged = "job_name" in fields and "job_id" in fields and record.name != job_log.log.logger.name
        return self._in_job.format(record) if is_tagged else super().formatMessage(record)

    def format_completed(self, runs: Sequence[Completed]) -> list[str]:
        start = self.format(_blank_record())
        return [
            f"{start}{run.name} #{run.id} (attempt {run.attempt}) completed in {seconds * 1000:.1f} ms\n"
            for run, seconds in runs
        ]


class JsonFormatter(logging.Formatter):
    """One object to a line. Whatever was passed as `extra` is a field."""

    def format(self, record: logging.LogRecord) -> str:
        fields = self._common_fields(record) | {"message": record.getMessage()}
        if record.exc_info:
            fields["exception"] = record.exc_text or self.formatException(record.exc_info)
        extra = {name: value for name, value in vars(record).items() if name not in _STANDARD and name not in fields}
        return json.dumps(fields | extra, default=str, skipkeys=True)

    def format_completed(self, runs: Sequence[Completed]) -> list[str]:
        start = json.dumps(self._common_fields(_blank_record()))[:-1]
        return [
            f'{start}, "message": {(name := _quoted(run.name))[:-1]} #{run.id} (attempt {run.attempt}) completed in '
            f'{seconds * 1000:.1f} ms", "job_name": {name}, "job_id": {run.id}, "queue": {_quoted(run.queue)}, '
            f'"attempt": {run.attempt}, "outcome": "completed", "duration": {seconds:.6f}}}\n'
            for run, seconds in runs
        ]

    def _common_fields(self, record: logging.LogRecord) -> dict[str, Any]:
        return {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
        }


class BulkHandler(logging.StreamHandler[TextIO]):
    """Writes the lines of the jobs that complete in one turn of the event loop together.

    A log record costs more than all the rest of a short job. So while nothing else would see the records of
    completed jobs, none is made.
    """

    def __init__(self, formatter: TextFormatter | JsonFormatter) -> None:
        super().__init__(sys.stderr)
        self.setFormatter(formatter)
        self._formatter = formatter
        self._completed: list[Completed] = []

    def add_completed(self, run: Run, seconds: float) -> bool:
        if not self._completed:
            if not self._is_the_only_reader():
                return False
            asyncio.get_running_loop().call_soon(self._write_completed)
        self._completed.append((run, seconds))
        return True

    def emit(self, record: logging.LogRecord) -> None:
        if self._completed and asyncio._get_running_loop() is not None:
            self._write_completed()  # The lines stay in order.
        super().emit(record)

    def _write_completed(self) -> None:
        runs, self._completed = self._completed, []
        if runs and self.lock is not None:
            with self.lock, suppress(OSError, ValueError):  # As with any record, a closed stream stops no work.
                self._write("".join(self._formatter.format_completed(runs)))

    def _write(self, text: str) -> None:
        """Processes may share one pipe, where only a write of up to 4,096 bytes is never mixed with another."""
        start = 0
        while start < len(text):
            end = text.rfind("\n", start, start + 4000) + 1 or text.index("\n", start) + 1
            self.stream.write(text[start:end])
            self.stream.flush()
            start = end

    def _is_the_only_reader(self) -> bool:
        jobs, package = job_log.log.logger, logging.getLogger("queuety_async")
        return (
            jobs.isEnabledFor(logging.INFO)
            and not (jobs.handlers or jobs.filters or package.handlers)
            and jobs.propagate
            and package.propagate
            and logging.root.handlers == [self]
            and self.filters == [_tag_with_job]
            and self.level <= logging.INFO
            and self.formatter is self._formatter
            and logging.getLogRecordFactory() is logging.LogRecord
            and "sentry_sdk" not in sys.modules
        )


def _tag_with_job(record: logging.LogRecord) -> bool:
    if (job := running_job.get()) is not None:
        vars(record).setdefault("job_name", job.name)
        vars(record).setdefault("job_id", job.id)
    return True


def configure(level: str, format: str, *, with_pid: bool) -> None:
    """As text, it keeps any handlers that the user's module has given the root logger, and that logger's level."""
    if format == "json" or not logging.root.handlers:
        handler = BulkHandler(JsonFormatter() if format == "json" else TextFormatter(with_pid=with_pid))
        logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
        job_log.bulk_writer = handler.add_completed
    if format == "json":
        logging.captureWarnings(True)
    for each in logging.root.handlers:
        each.addFilter(_tag_with_job)
    logging.getLogger("queuety_async").setLevel(level.upper())
