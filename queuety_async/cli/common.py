"""The options that commands share, and the app that those lead to."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from typing import TypeVar

import click

from ..admin import Admin
from ..admin.times import read_duration
from ..app import Queuety
from ..core.context import default_apps
from ..postgres.statements import Sql
from .discovery import find_app

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")

_APP = "queuety_async.app"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def duration(text: str) -> float:
    """An option's type: seconds."""
    if (seconds := read_duration(text)) is None:
        raise click.BadParameter(f"{text!r} is not a duration such as 90, 90s, 15m, 12h or 7d")
    return seconds


def database_options(command: F) -> F:
    """The command is passed `dsn` and `schema`. `app_for` and `load_app` read `--app` themselves."""
    app = click.option(
        "--app",
        metavar="MODULE[:ATTR]",
        expose_value=False,
        callback=lambda context, _, target: context.meta.update({_APP: target}),
        help="The module that has your app and its jobs. [default: $QUEUETY_APP, then jobs]",
    )
    dsn = click.option("--dsn", help='A PostgreSQL URL, or "embedded". [default: the app\'s, then $QUEUETY_DSN]')
    schema = click.option("--schema", help="The schema that holds the jobs. [default: the app's, then queuety]")
    return app(dsn(schema(command)))


def page_options(command: F) -> F:
    limit = click.option("--limit", "-n", default=50, show_default=True, help="How many to show, up to 10,000.")
    before = click.option("--before", type=int, metavar="ID", help="Start below this id, to get the next page.")
    return limit(before(command))


def app_for(dsn: str | None, schema: str | None) -> Queuety:
    """The app for a command that needs only its database. With `--dsn` and no `--app`, nothing is imported.

    It installs nothing, so that a mistyped database or schema is an error and not an empty queue.
    """
    target = click.get_current_context().meta.get(_APP)
    with redirect_stdout(sys.stderr):  # What the module prints must not spoil the command's JSON.
        app = Queuety() if dsn and not target else find_app(target, required=False)
    app.auto_migrate = False
    return _redirected(app, dsn, schema)


def load_app(module: str | None, dsn: str | None, schema: str | None) -> Queuety:
    """The app for a command that needs its jobs too. `module` is an argument that stands for `--app`."""
    target = click.get_current_context().meta.get(_APP)
    if module and target:
        raise click.UsageError("name the module once: either as an argument or with --app")
    app = find_app(module or target, required=True)
    if dsn and app in default_apps:
        raise click.UsageError("a Django project's jobs are in the database that its settings name: leave out --dsn")
    return _redirected(app, dsn, schema)


def _redirected(app: Queuety, dsn: str | None, schema: str | None) -> Queuety:
    app.dsn = dsn or app.dsn
    app.schema = Sql(schema or app.schema).schema
    return app


def ask(work: Callable[[Admin], Awaitable[T]], dsn: str | None, schema: str | None) -> T:
    """Open the database for one piece of administration."""
    app = app_for(dsn, schema)

    async def run() -> T:
        async with app:
            return await work(Admin(app))

    try:
        return asyncio.run(run())
    except ValueError as error:
        raise click.ClickException(str(error)) from None
