"""If the program has set Sentry up, gives each run a scope of its own, and makes each failure one event.

Sentry's scopes are mutable objects in context variables, so a copy of the context alone would share them.
"""

from __future__ import annotations

import logging
import sys
import traceback
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from .run import Run

Execute = Callable[[Run], Coroutine[Any, Any, None]]

_sdk: ContextVar[Any] = ContextVar("sentry_sdk", default=None)


def with_scopes(execute: Execute) -> Execute:
    """Without Sentry this returns `execute` itself, so that it costs a run nothing."""
    sdk = sys.modules.get("sentry_sdk")
    if sdk is None or not hasattr(sdk, "isolation_scope") or not sdk.is_initialized():
        return execute

    async def execute_in_scope(run: Run) -> None:
        _sdk.set(sdk)
        with sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            scope.set_new_propagation_context()
            scope.set_transaction_name(run.name, source="task")
            scope.set_tag("queuety.job", run.name)
            scope.set_tag("queuety.queue", run.queue)
            scope.set_context("job", {"id": run.id, "attempt": run.attempt, "tenant": run.tenant or None})
            scope.add_error_processor(_once_each())
            await execute(run)

    return execute_in_scope


def report(error: BaseException, level: int) -> None:
    """Send the failure of the current run, whichever of Sentry's integrations are on."""
    if (sdk := _sdk.get()) is not None:
        try:
            sdk.capture_exception(error, level=logging.getLevelName(level).lower())
        except Exception:
            traceback.print_exc()


def _once_each() -> Callable[[Any, Any], Any]:
    """Drops an exception that comes again, as when Sentry also makes events of log records."""
    seen: list[BaseException] = []

    def process(event: Any, exc_info: Any) -> Any:
        if any(error is exc_info[1] for error in seen):
            return None
        seen[:] = [*seen[-9:], exc_info[1]]
        return event

    return process
