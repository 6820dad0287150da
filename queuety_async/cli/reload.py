"""`worker --reload`: a parent that restarts its workers whenever a Python file changes."""

from __future__ import annotations

import logging
import os

import click

from ..core.checks import printable
from .supervisor import Child, catch_signals, stop_children

log = logging.getLogger("queuety_async")


def reload_on_change(count: int, *, shutdown_grace: float) -> int:
    """Returns the exit status. A worker that fails, as on a syntax error, starts again at the next change."""
    try:
        import watchfiles
    except ImportError:
        raise click.ClickException('--reload needs the "reload" extra: pip install ".[reload]"') from None
    signals = catch_signals("--reload")
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    children: list[Child] = []
    # The first workers start after the first look, so that no change slips in before the watch begins.
    for changes in watchfiles.watch(
        os.getcwd(),
        watch_filter=watchfiles.PythonFilter(),
        rust_timeout=100,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        if changes and not signals:
            log.info("%s changed; restarting", printable(os.path.relpath(min(path for _, path in changes))))
            stop_children(children, signals, shutdown_grace)
            children = []
        if signals:
            break
        children = children or [Child(index) for index in range(count)]
    return stop_children(children, signals, shutdown_grace)
