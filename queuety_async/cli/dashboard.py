from __future__ import annotations

import asyncio
import os
import re
import secrets
from contextlib import suppress

import click

from .common import app_for, database_options


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", default=8377, show_default=True, type=click.IntRange(0, 65535), help="The port; 0 takes a free one."
)
@database_options
def dashboard(host: str, port: int, dsn: str | None, schema: str | None) -> None:
    """Serve the web dashboard, and print its URL.

    The URL holds a token, which is new at each start unless $QUEUETY_DASHBOARD_TOKEN sets it.
    """
    try:
        from ..dashboard.server import serve
    except ImportError as error:
        raise click.ClickException(
            f'the dashboard needs the "dashboard" extra: pip install ".[dashboard]" ({error})'
        ) from None
    token = os.environ.get("QUEUETY_DASHBOARD_TOKEN") or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[\w-]{16,}", token, re.ASCII):
        raise click.ClickException("QUEUETY_DASHBOARD_TOKEN must be 16 or more letters, digits, - or _")
    app = app_for(dsn, schema)
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(app, host, port, token, lambda url: click.echo(f"The dashboard is at {url}")))
