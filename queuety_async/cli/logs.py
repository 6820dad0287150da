"""How a worker process writes its log, to standard error."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    """One object to a line. Whatever was passed as `extra` is a field."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        extra = {name: value for name, value in vars(record).items() if name not in _STANDARD and name not in fields}
        return json.dumps(fields | extra, default=str, skipkeys=True)


def configure(level: str, format: str, *, with_pid: bool) -> None:
    """As text, it leaves alone any logging that the user's module has set up."""
    if format == "json":
        handler = logging.StreamHandler()
        handler.setFormatter(JsonFormatter())
        logging.basicConfig(handlers=[handler], force=True)
        logging.captureWarnings(True)
    else:
        logging.basicConfig(format=f"%(asctime)s {'[%(process)d] ' if with_pid else ''}%(levelname)s %(message)s")
    logging.getLogger("queuety_async").setLevel(level.upper())
