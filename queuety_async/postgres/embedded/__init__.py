"""A private PostgreSQL server that runs for as long as any process holds a lease on its folder.

Three `flock`s in the folder coordinate the processes, since the kernel frees them however a process ends:

- `clients.lock` is shared by the leases. The keeper stops the server when it gets this lock to itself.
- `server.lock` is held by the keeper and by every PostgreSQL process. While it is free, none of them runs.
- `queuety.lock` lets one client at a time arrive or leave, and marks the folder as ours.
"""

import sys

from queuety_async.core.errors import ConfigurationError

if sys.platform == "win32":
    raise ConfigurationError("The embedded server needs Linux or macOS. Use WSL, or a postgresql:// DSN.")

from .client import Lease, lease

__all__ = ["Lease", "lease"]
