"""Finding the user's app, and the options that say where its database is."""

from __future__ import annotations

import asyncio
import importlib
import os
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable
from types import ModuleType
from typing import TypeVar

import click

from ..admin import Admin
from ..app import Queuety
from ..core.checks import printable
from ..postgres.statements import Sql

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def duration(text: str) -> float:
    """An option's type: seconds."""
    match = re.fullmatch(r"(\d*\.?\d+) ?([smhd]?)", text)
    if not match:
        raise click.BadParameter(f"{text!r} is not a duration such as 90, 90s, 15m, 12h or 7d")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86_400}.get(match[2], 1)


def database_options(command: F) -> F:
    dsn = click.option("--dsn", help='A PostgreSQL URL, or "embedded". [default: $QUEUETY_DSN]')
    schema = click.option("--schema", help="The schema that holds the jobs. [default: queuety]")
    return dsn(schema(command))


def filter_options(command: F) -> F:
    queue = click.option("--queue", "-q", help="Only the jobs of this queue.")
    name = click.option("--name", help="Only the jobs with this name, such as jobs.SendEmail.")
    return queue(name(command))


def app_for(dsn: str | None, schema: str | None) -> Queuety:
    """An app that installs nothing, so that a mistyped database or schema is an error and not an empty queue."""
    return Queuety(dsn, schema=schema or "queuety", auto_migrate=False)


def ask(work: Callable[[Admin], Awaitable[T]], dsn: str | None, schema: str | None) -> T:
    """Open the database for one piece of administration."""

    async def run() -> T:
        async with app_for(dsn, schema) as app:
            return await work(Admin(app))

    try:
        return asyncio.run(run())
    except ValueError as error:
        raise click.ClickException(str(error)) from None


def load_app(target: str | None, dsn: str | None, schema: str | None) -> Queuety:
    """Import `MODULE[:ATTR]` from the current folder. A module that only defines jobs gets a default app."""
    name, _, attribute = (target or os.environ.get("QUEUETY_APP") or "jobs").partition(":")
    if attribute.startswith("//"):
        raise click.ClickException("expected the module that defines your jobs, not a URL: pass that as --dsn")
    name = name.removesuffix(".py").removeprefix("./").replace("/", ".")
    before = set(sys.modules)
    module = _import(name)
    if attribute:
        app = getattr(module, attribute, None)
        if not isinstance(app, Queuety):
            raise click.ClickException(printable(f"{name}:{attribute} is not a Queuety app"))
    else:
        # An app that the module only reaches through its imports still has middleware that must apply.
        apps = _apps_in([module]) or _apps_in(sys.modules[new] for new in sys.modules.keys() - before)
        if len(apps) > 1:
            raise click.ClickException(f"{name} has several Queuety apps: name one, as in {name}:app")
        app = apps.pop() if apps else Queuety()
    app.dsn = dsn or app.dsn
    app.schema = Sql(schema or app.schema).schema
    return app


def _apps_in(modules: Iterable[ModuleType]) -> set[Queuety]:
    values = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
    return {value for value in values if issubclass(type(value), Queuety)}


def _import(name: str) -> ModuleType:
    missing = click.ClickException(
        printable(
            f"there is no module {name!r} in {os.getcwd()}: name the one that defines your jobs, or set QUEUETY_APP"
        )
    )
    if not name or name.startswith("."):
        raise missing
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        traceback.print_exception(error)
        raise SystemExit(1) from None
