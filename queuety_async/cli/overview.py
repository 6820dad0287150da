"""The commands that show the state of the whole: status, workers, limits, schedules and health."""

from __future__ import annotations

import os
import shlex
import socket
from typing import Any

import click

from ..admin import Admin, Limit, QueueInfo, WorkerInfo
from ..core.checks import printable
from ..core.info import Status
from ..schedules import ScheduleInfo
from .common import ask, database_options, json_option
from .output import counted, moment, print_json, print_table, relative, span

SCHEDULES_SHOWN = 100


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
@click.option("--override", type=(str, int), metavar="KEY MAX", help="Use MAX in place of the code's, until removed.")
@click.option("--remove-override", metavar="KEY", help="Go back to the code's max.")
@click.option("--reopen", metavar="KEY", help="End this key's pauses, and forget its failures and any learned rate.")
@click.option("--reset", metavar="KEY", help="Forget this throttle's exceptions, and wake its waiters.")
@click.option("--kind", help="The middleware to act on, such as ConcurrencyLimited, if the key does not tell.")
@click.option("--window", type=float, metavar="SECONDS", help="The rate limit to override, if the key does not tell.")
@json_option
@database_options
def limits(
    search: str,
    limit: int | None,
    override: tuple[str, int] | None,
    remove_override: str | None,
    reopen: str | None,
    reset: str | None,
    kind: str | None,
    window: float | None,
    as_json: bool,
    **database: Any,
) -> None:
    """Show limits, throttles, breakers and locks, or change one.

    Those with the most waiters come first. SEARCH is any part of a key or of a middleware's name.
    """
    if sum(action is not None for action in (override, remove_override, reopen, reset, search or None)) > 1:
        raise click.ClickException("give only one of SEARCH, --override, --remove-override, --reopen and --reset")
    if override is not None:
        it = ask(lambda admin: admin.override_limit(*override, kind=kind, window=window), **database)
        click.echo(f"{it.kind} '{it.key}' now allows {it.rule}.")
    elif remove_override is not None:
        had_one = ask(lambda admin: admin.remove_override(remove_override, kind=kind, window=window), **database)
        click.echo(f"{'Removed the' if had_one else 'There was no'} override on '{printable(remove_override)}'.")
    elif window is not None or (kind is not None and reopen is None):
        raise click.ClickException("--kind and --window go with --override and --remove-override, --kind with --reopen")
    elif reopen is not None:
        ask(lambda admin: admin.reopen(reopen, kind=kind), **database)
        click.echo(f"Reopened '{printable(reopen)}'.")
    elif reset is not None:
        ask(lambda admin: admin.reset_throttle(reset), **database)
        click.echo(f"Reset the throttle '{printable(reset)}'.")
    else:
        show_limits(search, limit, as_json, database)


def show_limits(search: str, limit: int | None, as_json: bool, database: dict[str, Any]) -> None:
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
        when = "when a job ends" if limit.is_full else "open"
    else:
        is_lock = limit.window is None and limit.decay is None and limit.state == "full"
        when = f"{'within' if is_lock else 'in'} {span(limit.opens_in)}"
    return when if limit.state in ("admitting", "full") else f"{when} ({limit.state})"


@click.command()
@click.option("--limit", "-n", type=int, help=f"How many to show, up to 10,000. A table has {SCHEDULES_SHOWN}.")
@click.option("--after", metavar="NAME", help="Start above this name, to get the next page.")
@json_option
@database_options
def schedules(limit: int | None, after: str | None, as_json: bool, **database: Any) -> None:
    """List the schedules, with their last and next runs."""
    if as_json and limit is None and after is None:
        # A script would not notice that the list was cut short, so it gets a page only if it asks for one.
        return print_json(ask(Admin.schedules, **database))
    size = SCHEDULES_SHOWN if limit is None else limit
    page = ask(lambda admin: admin.schedule_page(after=after, limit=size), **database)
    if as_json:
        print_json(page.schedules)
    else:
        headings = ["name", "rule", "queue", "next run", "last run", "last job"]
        print_table(headings, map(_schedule_row, page.schedules), empty="There are no schedules.")
    if page.next is not None:
        click.echo(f"There are more: add --after {printable(shlex.quote(page.next))}", err=True)


def _schedule_row(it: ScheduleInfo) -> tuple[object, ...]:
    if it.active:
        next_run = f"{moment(it.next_run)} ({relative(it.next_run)})"
    else:
        next_run = "paused" if it.paused else "no worker declares it"
    return it.name, it.rule, it.queue, next_run, it.last_run and relative(it.last_run), it.last_job and str(it.last_job)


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
