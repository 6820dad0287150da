"""Django's databases: the way to one, and the care of its connections in a worker."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet, ref

from django.db import connections

from ..core.context import running_job
from ..core.errors import ConfigurationError

_KEYWORDS = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}
# These are for Django or for psycopg. Whatever else is in OPTIONS is for the connection itself.
_NOT_LIBPQ = {
    *("assume_role", "isolation_level", "pool", "server_side_binding"),
    *("context", "cursor_factory", "prepare_threshold", "row_factory", "connection_factory"),
}
_opened_by_jobs: WeakSet[Any] = WeakSet()


def check_database(alias: str) -> None:
    """Raises `ConfigurationError` unless `alias` names a PostgreSQL database."""
    if alias not in connections or connections[alias].vendor != "postgresql":
        raise ConfigurationError(
            f"queuety-async keeps its jobs in DATABASES[{alias!r}], which must exist and be PostgreSQL: "
            'name another with QUEUETY = {"DATABASE": …}'
        )


def dsn_of(alias: str) -> str:
    """The key=value DSN of a database in `DATABASES`."""
    check_database(alias)
    settings = connections.settings[alias]
    options = {name: value for name, value in settings["OPTIONS"].items() if name not in _NOT_LIBPQ}
    options |= {keyword: settings[name] for name, keyword in _KEYWORDS.items() if settings[name]}
    if role := settings["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        options["options"] = f"{options.get('options', '')} -c role={escaped}".strip()
    return " ".join(f"{name}={_quoted(value)}" for name, value in options.items() if value is not None)


def _quoted(value: object) -> str:
    return "'" + str(value).replace("\\", "\\\\").replace("'", "\\'") + "'"


def check_once_per_job(connection: Any, **_: object) -> None:
    """Have each job test this connection before its first query on it, and reconnect if the server has dropped it.

    It receives `connection_created`, so it reaches every thread: those of `def handle`, `sync_to_async` and
    `to_thread`. It extends the check that Django makes once per request, before any cursor or transaction.
    """
    checked_for = _this_job()
    if checked_for is not None:
        _opened_by_jobs.add(connection)

    def close_if_dropped() -> None:
        nonlocal checked_for
        job = _this_job()
        if job is not None and job != checked_for and not connection.in_atomic_block:
            checked_for = job
            if connection.connection is not None and connection.autocommit and not connection.is_usable():
                connection.close()
        type(connection).close_if_health_check_failed(connection)

    connection.close_if_health_check_failed = close_if_dropped


def close_jobs_connections() -> None:
    """Close what jobs have opened in other threads. No job may be running."""
    for connection in list(_opened_by_jobs):
        connection.inc_thread_sharing()
        try:
            connection.close()
        finally:
            connection.dec_thread_sharing()


def _this_job() -> object | None:
    job = running_job.get()
    return None if job is None else ref(job)
