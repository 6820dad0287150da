"""The command that sends a job a signal."""

from __future__ import annotations

from typing import Any

import click

from ..admin import Admin
from ..core.checks import printable
from .common import ask, database_options


@click.command()
@click.argument("id", type=int)
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="null")
@database_options
def signal(id: int, name: str, value: str, **database: Any) -> None:
    """Send a job the signal that its steps.wait_for(NAME) returns. The value is null unless it is given."""

    async def send(admin: Admin) -> list[str]:
        awaited = (await admin.job(id)).awaited_signals
        if not await admin.signal(id, name, value):
            raise click.ClickException(f"job {id} already has the signal '{name}', and the first of a name stands")
        return awaited

    awaited = ask(send, **database)
    click.echo(f"Sent '{name}' to job {id}.")
    if name not in awaited:
        others = f" It waits for '{printable(awaited[0])}'." if awaited else ""
        click.echo(f"The job does not wait for that signal now, so it is kept until it does.{others}", err=True)
