from __future__ import annotations

import asyncio

import click

from ..postgres.statements import Sql
from .common import app_for, database_options


@click.command()
@database_options
@click.option("--sql", "print_sql", is_flag=True, help="Print the script for an empty database, and change nothing.")
def migrate(dsn: str | None, schema: str | None, print_sql: bool) -> None:
    """Install the schema, or bring it up to date."""
    app = app_for(dsn, schema)
    app.auto_migrate = True
    sql = Sql(app.schema)
    if print_sql:
        click.echo(f"BEGIN;\n{sql.migration()}\nCOMMIT;")
        return

    async def open_once() -> None:
        async with app:
            click.echo(f"The schema {sql.schema} is at version {sql.latest_version()}.")

    asyncio.run(open_once())
