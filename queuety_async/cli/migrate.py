from __future__ import annotations

import asyncio
from contextlib import ExitStack, closing

import click

from ..app import Queuety
from ..postgres.compatibility import check_compatibility
from ..postgres.database import Database
from ..postgres.migrate import read_state
from ..postgres.release import this_release
from ..postgres.statements import Sql
from . import logs
from .common import app_for, database_options


@click.command()
@database_options
@click.option("--sql", "print_sql", is_flag=True, help="Print the script, and change nothing.")
@click.option(
    "--from",
    "after",
    type=click.IntRange(0),
    metavar="VERSION",
    help="Leave out of the script what this version has. [default: the version at --dsn if that is given, else 0]",
)
def migrate(dsn: str | None, schema: str | None, print_sql: bool, after: int | None) -> None:
    """Install the schema, or bring it up to date."""
    app, latest = app_for(dsn, schema), this_release().version
    sql = Sql(app.schema)
    if after is not None and not print_sql:
        raise click.ClickException("--from goes with --sql: without that, the database's own version is used")
    if after is not None and after > latest:
        raise click.ClickException(f"--from {after} is past version {latest}, which is the latest that this code knows")
    if not print_sql:
        logs.configure("info", "text", with_pid=False)
        click.echo(f"The schema {sql.schema} is at version {asyncio.run(_upgrade(app))}.")
        return
    # QUEUETY_DSN is not read here. It often names a database that is ahead of the ones that the script is for.
    if after is None:
        after = min(asyncio.run(_version_at(dsn, sql)), latest) if dsn else 0
    click.echo(sql.migration(after), nl=False)


async def _upgrade(app: Queuety) -> int:
    app.auto_migrate = True
    async with app:
        return (await read_state(app.db)).version


async def _version_at(dsn: str, sql: Sql) -> int:
    with ExitStack() as stack:
        if dsn.partition(":")[0] == "embedded":
            from ..postgres import embedded

            dsn = stack.enter_context(closing(embedded.lease(dsn.partition(":")[2] or None))).dsn
        state = await read_state(stack.enter_context(closing(Database(sql, dsn))), repair=False)
    check_compatibility(sql.schema, state.version, state.oldest_version)
    return state.version
