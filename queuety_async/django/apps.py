"""Sets the app up from the project's settings, as Django starts."""

from __future__ import annotations

from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import close_old_connections, connections
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules, import_string

from ..app import Queuety
from ..core.context import default_apps
from .databases import check_once_per_job, close_jobs_connections
from .project_app import DjangoApp, app

_SETTINGS = "DATABASE", "SCHEMA", "MIDDLEWARE", "PROPAGATE", "AUTO_MIGRATE", "RETENTION", "DIRECT_DSN"


class QueuetyConfig(AppConfig):
    name = "queuety_async.django"
    label = "queuety_async"

    def ready(self) -> None:
        if app not in default_apps:
            _configure(getattr(settings, "QUEUETY", {}))
            default_apps.append(app)
            app.thread_clean_ups.append(close_old_connections)
            connection_created.connect(check_once_per_job)
            post_migrate.connect(_close_with_test_database)


def find_jobs() -> Queuety:
    """Import the modules `jobs` and `tasks` of each installed app, and return the project's app."""
    autodiscover_modules("jobs", "tasks")
    return app


def _configure(given: dict[str, Any]) -> None:
    if unknown := given.keys() - set(_SETTINGS):
        raise ImproperlyConfigured(f"QUEUETY has the unknown key {min(unknown)!r}: the keys are {', '.join(_SETTINGS)}")
    options = {name.lower(): value for name, value in given.items()}
    app.database = options.pop("database", DjangoApp.database)
    for name in options.keys() & {"middleware", "propagate"}:
        if isinstance(listed := options[name], dict):
            options[name] = {_resolved(item): kind for item, kind in listed.items()}
        elif isinstance(listed, list | tuple):
            options[name] = [_resolved(item) for item in listed]
        else:
            raise ImproperlyConfigured(f"QUEUETY[{name.upper()!r}] must be a list, not {listed!r}")
    # The app exists before the settings are read, and may have been given hooks and middleware since.
    checked = Queuety(**options)
    app.middleware += checked.middleware
    for name in "schema", "propagation", "auto_migrate", "retention", "direct_dsn":
        setattr(app, name, getattr(checked, name))


def _resolved(item: object) -> Any:
    return import_string(item) if isinstance(item, str) else item


def _close_with_test_database(using: str, **_: object) -> None:
    """A test run migrates its database and later drops it, which PostgreSQL refuses while the app is connected."""
    creation: Any = connections[using].creation
    if using == app.database and "destroy_test_db" not in vars(creation):
        destroy = creation.destroy_test_db

        def close_and_destroy(*args: object, **options: object) -> None:
            app.close_sync()
            close_jobs_connections()
            destroy(*args, **options)

        creation.destroy_test_db = close_and_destroy
        app.close_sync()  # What was opened before now leads to the real database.
