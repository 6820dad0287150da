"""Finding the user's app, and the options that say where its database is."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TypeVar

import click

from ..app import Queuety
from ..checks import printable
from ..postgres.sql import Sql

F = TypeVar("F", bound=Callable[..., object])


def database_options(command: F) -> F:
    dsn = click.option("--dsn", help='A PostgreSQL URL, or "embedded". [default: $QUEUETY_DSN]')
    schema = click.option("--schema", help="The schema that holds the jobs. [default: queuety]")
    return dsn(schema(command))


def load_app(target: str | None, dsn: str | None, schema: str | None) -> Queuety:
    """Import `MODULE[:ATTR]` from the current folder. A module that only defines jobs gets a default app."""
    name, _, attribute = (target or os.environ.get("QUEUETY_APP") or "jobs").partition(":")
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
