"""Steps: the parts of a handler that are done once, and the waits between them that hold no worker.

A handler always starts from its top, and a step that has finished returns what it stored. Steps are matched by name.
"""

from .api import call, gather, idempotency_key, run, sleep, wait_for

__all__ = ["call", "gather", "idempotency_key", "run", "sleep", "wait_for"]
