"""The `queuety-async` command."""

from __future__ import annotations

from typing import Any

import click

from ..errors import QueuetyError
from .migrate import migrate
from .worker import worker


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except QueuetyError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, commands=[worker, migrate], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="queuety-async")
def main() -> None:
    """Run and manage background jobs on PostgreSQL."""
