"""Django support. Add "queuety_async.django" to `INSTALLED_APPS`, and `app` is set up from the settings."""

from .project_app import app

__all__ = ["app"]
