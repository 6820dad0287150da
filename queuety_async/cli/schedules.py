"""The command that lists schedules, pauses them and runs them out of turn."""

from __future__ import annotations

import json
import shlex
from typing import Any

import click

from ..core.checks import printable
from ..schedules import ScheduleInfo, list_schedules
from .common import ask, database_options, json_option
from .output import print_json, print_table, relative

SCHEDULES_SHOWN = 100
PAYLOAD_SHOWN = 200


@click.command()
@click.argument("search", default="")
@click.option("--troubled", is_flag=True, help="Only those that have a problem.")
@click.option("--limit", "-n", type=int, help=f"How many to show, up to 10,000. A table has {SCHEDULES_SHOWN}.")
@click.option("--after", metavar="NAME", help="Start above this name, to get the next page.")
@click.option("--pause", metavar="NAME", help="Stop this schedule's ticks.")
@click.option("--resume", metavar="NAME", help="Go on from its next tick.")
@click.option("--run-now", metavar="NAME", help="Dispatch its job now, and leave its next run as it is.")
@json_option
@database_options
def schedules(
    pause: str | None,
    resume: str | None,
    run_now: str | None,
    as_json: bool,
    dsn: str | None,
    schema: str | None,
    **query: Any,
) -> None:
    """List the schedules, with their last and next runs, or act on one.

    SEARCH is any part of a schedule's name or of its job's.
    """
    if sum(action is not None for action in (pause, resume, run_now)) + any(query.values()) > 1:
        raise click.ClickException("give only one of --pause, --resume and --run-now, and no search with it")
    if pause is not None:
        has_changed = ask(lambda admin: admin.pause_schedule(pause), dsn, schema)
        click.echo(f"Paused '{pause}'." if has_changed else f"'{pause}' was already paused.")
    elif resume is not None:
        has_changed = ask(lambda admin: admin.resume_schedule(resume), dsn, schema)
        click.echo(f"Resumed '{resume}'." if has_changed else f"'{resume}' was not paused.")
    elif run_now is not None:
        ref = ask(lambda admin: admin.run_schedule(run_now), dsn, schema)
        if not ref.created:
            raise click.ClickException(f"nothing was dispatched: '{run_now}' is unique, and job {ref.id} is unfinished")
        click.echo(f"Dispatched job {ref.id}.")
    elif as_json and query["limit"] is None and query["after"] is None:
        # A script would not notice that the list was cut short, so it gets a page only if it asks for one.
        print_json(ask(lambda admin: list_schedules(admin.app, **query), dsn, schema))
    else:
        _show_page(query, as_json, dsn, schema)


def _show_page(query: dict[str, Any], as_json: bool, dsn: str | None, schema: str | None) -> None:
    size: dict[str, Any] = {"limit": SCHEDULES_SHOWN} if query["limit"] is None else {}
    page = ask(lambda admin: admin.schedule_page(**query | size), dsn, schema)
    if as_json:
        print_json(page.schedules)
    else:
        headings = ["name", "rule", "queue", "next run", "last run", "last job", "payload"]
        empty = "No schedule matches." if query["search"] or query["troubled"] else "There are no schedules."
        print_table(headings, map(_row, page.schedules), empty=empty, trim=True)
        if problems := {each.name: each.explanation for each in page.schedules if each.problem}:
            click.echo()
            print_table(["schedule", "problem"], problems.items(), empty="")
    if page.next is not None:
        click.echo(f"There are more: add --after {printable(shlex.quote(page.next))}", err=True)


def _row(it: ScheduleInfo) -> tuple[object, ...]:
    if it.active:
        next_run = f"{it.local_next_run:%Y-%m-%d %H:%M:%S %Z} ({relative(it.next_run)})"
    else:
        next_run = "paused" if it.paused else "no worker declares it"
    last_job = it.last_job and f"{it.last_job} ({it.last_status or 'pruned'})"
    payload = None if it.payload is None else printable(json.dumps(it.payload, ensure_ascii=False), PAYLOAD_SHOWN)
    return it.name, it.rule, it.queue, next_run, it.last_run and relative(it.last_run), last_job, payload
