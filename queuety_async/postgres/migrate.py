"""Brings a schema to the version that this code needs."""

from __future__ import annotations

import asyncpg

from ..core.checks import printable
from ..core.errors import ConfigurationError
from .database import Database
from .statements import Sql

_TIMEOUT = 600


async def ensure_schema(db: Database, *, migrate: bool) -> int:
    """Return the version that was found. On a current schema this only reads."""
    sql, latest = db.sql, db.sql.latest_version()

    async def apply(connection: asyncpg.Connection) -> int:
        await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        await connection.execute(sql["lock_migrations"])
        version, has_schema = await _inspect(connection, sql)
        if version < latest:
            try:
                await connection.execute(sql.migration(version, create_schema=not has_schema))
            except asyncpg.InsufficientPrivilegeError as error:
                raise ConfigurationError(
                    f"this role may not migrate the schema {sql.schema!r} ({error}): "
                    "run `queuety-async migrate` as a role that may"
                ) from None
        await connection.execute("COMMIT")
        return version

    found, _ = await db.run(lambda connection: _inspect(connection, sql))
    if found < latest and migrate:
        found = await db.run(apply, _TIMEOUT)
    elif found < latest:
        state = f"at version {found}, and this code needs {latest}" if found else "not installed"
        raise ConfigurationError(f"the schema {sql.schema!r} is {state}: run `queuety-async migrate`")
    if found > latest:
        raise ConfigurationError(
            f"the schema {sql.schema!r} is at version {found}, newer than the {latest} that this code knows: "
            "upgrade queuety-async"
        )
    return found


async def _inspect(connection: asyncpg.Connection, sql: Sql) -> tuple[int, bool]:
    encoding = connection.get_settings().server_encoding
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ConfigurationError(f"the database's encoding is {encoding}, which cannot hold all text: use a UTF8 one")
    ((installed, has_schema),) = await connection.fetch(sql["is_installed"], sql.schema)
    try:
        return await connection.fetchval(sql["version"]) if installed else 0, has_schema
    except asyncpg.InsufficientPrivilegeError:
        role = printable(connection.get_settings().session_authorization).replace('"', '""')
        raise ConfigurationError(
            f"this role may not use the schema {sql.schema!r}. As its owner, run: "
            f'GRANT USAGE ON SCHEMA "{sql.schema}" TO "{role}"; '
            f'GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA "{sql.schema}" TO "{role}";'
        ) from None
