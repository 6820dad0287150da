"""The commands that show the state of the whole: status, workers, limits, schedules and health."""

from __future__ import annotations

import socket
from typing import Any

import click

from ..admin import Admin, Limit, QueueInfo, WorkerInfo
from ..core.checks import printable
from ..core.info import Status
from .common import ask, database_options, json_option
from .output import counted, moment, print_json, print_table, relative, span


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
            sum(worker.queues is None or queue.name in worker.queues for worker in alive),
        )
        for queue in queues
    ]
    print_table(["queue", *shown, "oldest due", "workers"], rows, empty="There are no jobs.")
    slots = sum(worker.concurrency for worker in alive)
    click.echo(f"\n{counted(len(alive), 'live worker')}, with room for {counted(slots)} at once.")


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
@click.argument("search", default="")
@click.option("--limit", "-n", type=int, help="How many to show. [default: 100; as JSON, all]")
@click.option("--reset", metavar="KEY", help="Forget this throttle's exceptions, and wake its waiters.")
@json_option
@database_options
def limits(search: str, limit: int | None, reset: str | None, as_json: bool, **database: Any) -> None:
    """Show rate limits, throttles and locks, or reset a throttle.

    Those with the most waiters come first. SEARCH is any part of a key or of a middleware's name.
    """
    if reset is not None:
        ask(lambda admin: admin.reset_throttle(reset), **database)
        return click.echo(f"Reset the throttle '{printable(reset)}'.")
    wanted = limit if limit is not None else 1_000_000 if as_json else 100
    page = ask(lambda admin: admin.limits(search=search, limit=wanted), **database)
    if as_json:
        print_json(page.limits)
    else:
        rows = [(it.kind, it.key, it.rule, it.used, holders(it), it.waiters, opening(it)) for it in page.limits]
        headings = ["kind", "key", "rule", "used", "held by", "waiters", "opens"]
        print_table(headings, rows, empty="No limit in use matches." if search else "No limit or lock is in use.")
    if page.total > len(page.limits):
        click.echo(f"These are {len(page.limits):,} of {page.total:,}: give a search, or a higher --limit.", err=True)


def holders(limit: Limit) -> str | None:
    return ", ".join(map(str, limit.holders)) or None


def opening(limit: Limit) -> str:
    if limit.opens_in is None:
        return "when a job ends" if limit.is_full else "open"
    is_lock = limit.window is None and limit.decay is None
    return f"{'within' if is_lock else 'in'} {span(limit.opens_in)}"


@click.command()
@json_option
@database_options
def schedules(as_json: bool, **database: Any) -> None:
    """List the schedules, with their last and next runs."""
    found = ask(Admin.schedules, **database)
    if as_json:
        return print_json(found)
    rows = [
        (
            it.name,
            it.rule,
            it.queue,
            f"{moment(it.next_run)} ({relative(it.next_run)})" if it.active else "no worker declares it",
            it.last_run and relative(it.last_run),
            it.last_job and str(it.last_job),
        )
        for it in found
    ]
    print_table(["name", "rule", "queue", "next run", "last run", "last job"], rows, empty="There are no schedules.")


@click.command()
@click.option("--any-host", is_flag=True, help="Accept a worker anywhere, not only on this host.")
@database_options
def health(any_host: bool, **database: Any) -> None:
    """Exit with 0 if a worker on this host is alive, else with 1."""
    host = socket.gethostname()
    alive = [worker for worker in ask(Admin.workers, **database) if worker.alive and (any_host or worker.host == host)]
    place = "" if any_host else f" on {host}"
    if not alive:
        raise click.ClickException(f"there is no live worker{place}")
    click.echo(f"Healthy: {counted(len(alive), 'live worker')}{place}.")
