"""Makes sure that a schema has the tables and the functions that this code needs."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import NamedTuple

import asyncpg

from ..core.checks import printable
from ..core.errors import ConfigurationError, DatabaseError
from ..core.logs import get_logger
from .compatibility import check_compatibility
from .database import Database
from .release import this_release
from .script import oldest_version
from .statements import Sql

log = get_logger("queuety_async")

MIGRATION_TIMEOUT = 3600
LOOK_FOR_WORKERS_EVERY = 0.25
REMIND_EVERY = 30.0
# With these, the script says that it may succeed later.
WORKERS_ARE_RUNNING, TABLES_ARE_LOCKED = "55006", "55P03"


class SchemaState(NamedTuple):
    version: int = 0
    oldest_version: int = 0
    """Code that needs an earlier version than this can no longer run."""
    has_functions: bool = False
    """Whether this release's are installed."""


async def ensure_schema(db: Database, *, migrate: bool) -> None:
    """On a current schema this is two reads. Otherwise it waits for as long as old workers or locks are in the way.

    Raises `ConfigurationError` if the schema is too new, or needs a migration that is not allowed.
    """
    schema, state = db.sql.schema, await read_state(db)
    if migrate and not state.has_functions and state.oldest_version <= this_release().version:
        await _migrate(db, state)
        state = await read_state(db)
    check_compatibility(schema, state.version, state.oldest_version)
    if not state.has_functions:
        raise ConfigurationError(f"the schema {schema!r} {_what_is_missing(state)}: run `queuety-async migrate`")


async def read_state(db: Database, *, repair: bool = True) -> SchemaState:
    """Find out what is installed. With `repair`, sequences that are behind their tables are moved on."""

    async def read(connection: asyncpg.Connection) -> SchemaState:
        encoding = connection.get_settings().server_encoding
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise ConfigurationError(
                f"the database's encoding is {encoding}, which cannot hold all text: use a UTF8 one"
            )
        try:
            return await _read_state(connection, db.sql, repair)
        except asyncpg.InsufficientPrivilegeError:
            schema = db.sql.schema
            role = printable(connection.get_settings().session_authorization).replace('"', '""')
            raise ConfigurationError(
                f"this role may not use the schema {schema!r}. As its owner, run: "
                f'GRANT USAGE ON SCHEMA "{schema}" TO "{role}"; '
                f'GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA "{schema}" TO "{role}";'
            ) from None

    while True:
        try:
            return await db.run(read)
        except DatabaseError as error:
            # The reads time out while another process is in the middle of a long migration.
            if not (error.may_have_committed and (await db.fetch("is_migrating"))[0][0]):
                raise
            log.warning("waiting for another process to migrate the schema %r", db.sql.schema)


async def _read_state(connection: asyncpg.Connection, sql: Sql, repair: bool) -> SchemaState:
    ((has_tables, has_functions),) = await connection.fetch(sql["is_installed"], sql.schema, this_release().digest)
    if not has_tables:
        return SchemaState()
    if not (has_functions and repair):
        ((version, oldest),) = await connection.fetch(sql["schema_version"])
        # That read may have waited for a migration, which the first did not see.
        ((_, has_functions),) = await connection.fetch(sql["is_installed"], sql.schema, this_release().digest)
        return SchemaState(version, oldest, has_functions)
    ((version, oldest, reused_ids),) = await connection.fetch(sql["check_schema"])
    if reused_ids:
        raise ConfigurationError(
            f"the sequence of job ids was set too low, and unfinished jobs have the ids of finished ones, such as "
            f"{', '.join(map(str, reused_ids))}. To forget those finished jobs, run this and start again: "
            + sql["forget_reused_ids"]
        )
    return SchemaState(version, oldest, has_functions=True)


def _what_is_missing(state: SchemaState) -> str:
    if state.version == 0:
        return "is not installed"
    if state.version < this_release().version:
        return f"is at version {state.version}, and this code needs {this_release().version}"
    return "lacks the functions of this release"


async def _migrate(db: Database, state: SchemaState) -> None:
    schema, script = db.sql.schema, db.sql.migration(state.version)

    async def apply(connection: asyncpg.Connection) -> None:
        await connection.execute("BEGIN")
        await connection.execute("SET LOCAL statement_timeout = 0")
        try:
            await connection.execute(script)
        except asyncpg.InsufficientPrivilegeError as error:
            raise ConfigurationError(
                f"this role may not migrate the schema {schema!r} ({printable(str(error))}): "
                "run `queuety-async migrate` as a role that may"
            ) from None
        except asyncpg.DependentObjectsStillExistError as error:
            raise ConfigurationError(
                f"the schema {schema!r} cannot be upgraded while objects of yours depend on parts that it replaces. "
                f"Drop them first: {printable(getattr(error, 'detail', None) or str(error))}"
            ) from None
        await connection.execute("COMMIT")

    while True:
        try:
            return await db.run(apply, MIGRATION_TIMEOUT)
        except DatabaseError as error:
            if error.sqlstate == WORKERS_ARE_RUNNING:
                await _wait_for_workers(db, state)
            elif error.sqlstate == TABLES_ARE_LOCKED:
                log.warning("still trying to migrate: %s", error.__cause__)
            else:
                raise


async def _wait_for_workers(db: Database, state: SchemaState) -> None:
    """Return once the old workers have stopped, or another process has done the upgrade."""
    # A schema that records which code may run on it has workers that read that, and so can be asked to stop.
    can_ask = state.oldest_version > 0
    advice = "they have been asked to" if can_ask else "they do not stop by themselves, so stop them now"
    oldest, reported, remind_at = oldest_version(), None, 0.0
    while True:
        # These wait if another process has begun the upgrade.
        ((workers,),) = await db.fetch("running_workers", timeout=MIGRATION_TIMEOUT)
        ((version, _),) = await db.fetch("schema_version", timeout=MIGRATION_TIMEOUT)
        if workers is None or version >= oldest:
            return
        if can_ask:
            await db.fetch("announce_upgrade", oldest, timeout=MIGRATION_TIMEOUT)
        if workers != reported or monotonic() > remind_at:
            reported, remind_at = workers, monotonic() + REMIND_EVERY
            log.warning(
                "the upgrade of the schema %r to version %d is waiting for older workers to stop (%s): %s",
                db.sql.schema,
                this_release().version,
                advice,
                printable(workers),
            )
        await asyncio.sleep(LOOK_FOR_WORKERS_EVERY)
