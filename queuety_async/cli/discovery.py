"""Finds the user's app."""

from __future__ import annotations

import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import click

from ..app import Queuety
from ..core.checks import printable

DEFAULT_MODULE = "jobs"


def find_app(target: str | None, *, required: bool) -> Queuety:
    """The app in `MODULE[:ATTR]`, which defaults to `QUEUETY_APP`, then to the Django project, and then to `jobs`.

    A module that only defines jobs gets a default app. So does a folder with no `jobs`, unless one is `required`.
    """
    target = target or os.environ.get("QUEUETY_APP")
    name, _, attribute = (target or DEFAULT_MODULE).partition(":")
    if attribute.startswith("//"):
        raise click.ClickException("expected the module that defines your jobs, not a URL: pass that as --dsn")
    name = name.removesuffix(".py").removeprefix("./").replace("/", ".")
    sys.path.insert(0, os.getcwd())
    project_app = _set_django_up()
    if project_app is not None and not target:
        return project_app
    before = set(sys.modules)
    module = _import(name)
    if module is None:
        if target or required:
            cure = "name the one that defines your jobs, or set QUEUETY_APP"
            raise click.ClickException(printable(f"there is no module {name!r} in {os.getcwd()}: {cure}"))
        return Queuety()
    if attribute:
        app = getattr(module, attribute, None)
        if not isinstance(app, Queuety):
            raise click.ClickException(printable(f"{name}:{attribute} is not a Queuety app"))
        return app
    # An app that the module only reaches through its imports still has middleware that must apply.
    apps = _apps_in([module]) or _apps_in(sys.modules[new] for new in sys.modules.keys() - before)
    if len(apps) > 1:
        raise click.ClickException(f"{name} has several Queuety apps: name one, as in {name}:app")
    return apps.pop() if apps else project_app or Queuety()


def _set_django_up() -> Queuety | None:
    """If this is a Django project that has installed the integration, start it, and return its app."""
    name = os.environ.get("DJANGO_SETTINGS_MODULE") or _settings_in(Path("manage.py"))
    if not name or not find_spec("django"):
        return None
    installed = getattr(_import(name), "INSTALLED_APPS", ())
    if not any(entry.startswith("queuety_async.django") for entry in installed):
        return None
    import django

    from ..django.apps import find_jobs

    os.environ["DJANGO_SETTINGS_MODULE"] = name
    django.setup()
    return find_jobs()


def _settings_in(manage: Path) -> str | None:
    text = manage.read_text("utf-8", "replace") if manage.is_file() else ""
    match = re.search(r"""DJANGO_SETTINGS_MODULE["']\s*,\s*["']([\w.]+)["']""", text)
    return match and match[1]


def _apps_in(modules: Iterable[ModuleType]) -> set[Queuety]:
    values = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
    return {value for value in values if issubclass(type(value), Queuety)}


def _import(name: str) -> ModuleType | None:
    """Returns None if there is no such module. An error in the module itself ends the command, with its traceback."""
    if not name or name.startswith("."):
        return None
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        traceback.print_exception(error)
        raise SystemExit(1) from None
