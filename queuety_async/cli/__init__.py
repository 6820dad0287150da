"""The `queuety-async` command."""

from __future__ import annotations

import re
from typing import Any

import click

from ..core.checks import printable
from ..core.errors import QueuetyError
from .actions import cancel, pause, purge, resume, retry, unblock
from .dashboard import dashboard
from .dispatch import dispatch
from .jobs import flows, inspect
from .limits import blocked, limits
from .migrate import migrate
from .overview import health, status, workers
from .schedules import schedules
from .search import errors, list_jobs
from .signal import signal
from .worker import worker

_PASSWORD_OPTION = r"(password\s*=\s*)(?:\\?'.*'|(?:\\.|\S)+)"


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Every expected failure is one line. It may quote a DSN that was typed in the wrong place."""
        try:
            return super().invoke(ctx)
        except (QueuetyError, click.ClickException) as error:
            message = error.format_message() if isinstance(error, click.ClickException) else str(error)
            message = re.sub(r"://(?!user:password@).*@", "://…@", re.sub(_PASSWORD_OPTION, r"\1…", message))
            click.ClickException(printable(message)).show()
            ctx.exit(getattr(error, "exit_code", 1))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="queuety-async")
def main() -> None:
    """Run and manage background jobs on PostgreSQL."""


for _command in (
    *(worker, dispatch, migrate, dashboard),
    *(status, list_jobs, errors, inspect, workers, limits, blocked, schedules, flows, health),
    *(retry, unblock, cancel, purge, pause, resume, signal),
):
    main.add_command(_command)
