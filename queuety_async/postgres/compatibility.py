"""Whether this release may still run on a schema that a newer one has changed, or is about to."""

from __future__ import annotations

import asyncpg

from ..core.errors import ConfigurationError
from .release import this_release

FUNCTIONS_ARE_GONE = "If a newer release has upgraded the schema, upgrade queuety-async and restart this process."


class OutdatedRelease(ConfigurationError):
    """This code is too old for the schema. If `is_pending`, the upgrade is still waiting for old workers to stop."""

    def __init__(self, schema: str, version: int, *, is_pending: bool = False) -> None:
        super().__init__(
            f"the schema {schema!r} is {'being upgraded to' if is_pending else 'at'} version {version}, newer than the "
            f"{this_release().version} that this code knows, and not compatible with it: upgrade queuety-async"
        )
        self.is_pending = is_pending


def are_functions_gone(error: Exception) -> bool:
    """Whether this is what a process meets that has stayed open through a breaking migration."""
    return isinstance(error, asyncpg.UndefinedFunctionError) and f"_{this_release().digest}(" in str(error)


def check_compatibility(schema: str, version: int, oldest_version: int, pending_version: int | None = None) -> None:
    """Raise `OutdatedRelease` if that is what these columns of the view `compatibility` say."""
    ours = this_release().version
    if oldest_version > ours:
        raise OutdatedRelease(schema, version)
    if pending_version is not None and pending_version > ours:
        raise OutdatedRelease(schema, pending_version, is_pending=True)
