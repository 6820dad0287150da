"""The commands that show the state of the whole: status, workers and health."""

from __future__ import annotations

import os
import socket
from typing import Any

import click

from ..admin import Admin, QueueInfo, WorkerInfo
from ..core.checks import printable
from ..core.info import Status
from .common import ask, database_options, json_option
from .output import counted, print_json, print_table, relative, span


@click.command()
@json_option
@database_options
def status(as_json: bool, **database: Any) -> None:
    """Show each queue's counts, oldest due job and workers."""

    async def read(admin: Admin) -> tuple[list[QueueInfo], list[WorkerInfo]]:
        return await admin.queues(), [worker for worker in await admin.workers() if worker.alive]

    queues, alive = ask(read, **database)
    if as_json:
        return print_json({queue.name: queue.counts for queue in queues})
    # Without the two rare statuses, the table fits 80 columns.
    rare = Status.SKIPPED, Status.CANCELLED
    shown = [status for status in Status if status not in rare or any(queue.counts[status] for queue in queues)]
    rows = [
        (
            f"{queue.name} (paused)" if queue.paused else queue.name,
            *(queue.counts[status] for status in shown),
            span(queue.oldest_due),
            queue.workers,
        )
        for queue in queues
    ]
    print_table(["queue", *shown, "oldest due", "workers"], rows, empty="There are no jobs.")
    slots = sum(worker.concurrency for worker in alive)
    click.echo(f"\n{counted(len(alive), 'live worker')}, with room for {counted(slots)} at once.")
    for queue in queues:
        if queue.undefined:
            click.echo(printable(f"No worker on the queue '{queue.name}' defines {', '.join(queue.undefined)}."))


@click.command()
@json_option
@database_options
def workers(as_json: bool, **database: Any) -> None:
    """List the workers."""
    found = ask(Admin.workers, **database)
    if as_json:
        return print_json(found)
    rows = [
        (
            str(worker.id),
            "alive" if worker.alive else "lost",
            worker.host,
            str(worker.pid),
            ", ".join(worker.queues or ["all"]),
            f"{worker.running:,}/{worker.concurrency:,}",
            relative(worker.started_at),
            f"{span(worker.silent_for)} ago",
        )
        for worker in found
    ]
    headings = ["id", "state", "host", "pid", "queues", "running", "started", "seen"]
    print_table(headings, rows, empty="There are no workers.")


@click.command()
@click.option("--any-host", is_flag=True, help="Accept a worker anywhere, not only on this host.")
@database_options
def health(any_host: bool, **database: Any) -> None:
    """Exit with 0 if a worker on this host is alive, else with 1."""
    host = socket.gethostname()
    # A probe runs often and has little time, so it does not import the app to learn what the environment says.
    database["dsn"] = database["dsn"] or os.environ.get("QUEUETY_DSN")
    alive = [worker for worker in ask(Admin.workers, **database) if worker.alive and (any_host or worker.host == host)]
    place = "" if any_host else f" on {host}"
    if not alive:
        raise click.ClickException(f"there is no live worker{place}")
    click.echo(f"Healthy: {counted(len(alive), 'live worker')}{place}.")
