"""The web dashboard, a view of `queuety_async.admin`. It needs the "dashboard" extra."""

from .access import Authorize
from .site import Dashboard

__all__ = ["Authorize", "Dashboard"]
