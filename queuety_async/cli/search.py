"""The commands that find jobs: list and errors."""

from __future__ import annotations

import shlex
from time import monotonic
from typing import Any

import click

from ..admin import Admin, ErrorGroup, JobFilter, JobPage, JobSummary, Reach, Tally
from ..core.checks import MAX_COUNT, printable
from ..core.info import Status
from .common import ask, database_options, json_option, page_options
from .filters import filter_options
from .output import counted, moment, print_json, print_table, relative

# These are seconds, unless --all is given. A search of payloads, with the command's start, stays within one.
PAYLOAD_SEARCH_TIME = 0.2
ERRORS_TIME = 3.0

_status_option = click.option(
    "--status", "-s", multiple=True, metavar="STATUS", help=f"{', '.join(Status)} or unfinished. Repeat for more."
)
_all_option = click.option("--all", "-a", "thorough", is_flag=True, help="Look at every job, however long that takes.")


@click.command("list")
@click.argument("words", required=False, metavar="[TEXT]")
@_status_option
@filter_options
@page_options
@_all_option
@click.option("--count", "only_count", is_flag=True, help="Print only how many jobs match, having looked at all.")
@json_option
@database_options
def list_jobs(
    matching: JobFilter,
    limit: int,
    before: int | None,
    thorough: bool,
    only_count: bool,
    as_json: bool,
    **database: Any,
) -> None:
    """List jobs, newest first. TEXT is short for --text, and also finds the job that has it as its id."""
    if only_count:
        return click.echo(ask(lambda admin: admin.count(matching), **database))

    async def read(admin: Admin) -> tuple[JobPage, Tally | None]:
        deadline = monotonic() + PAYLOAD_SEARCH_TIME
        within = PAYLOAD_SEARCH_TIME if matching.reads_payloads and not thorough else None
        page = await admin.jobs(matching, before=before, limit=limit, within=within)
        if as_json or not matching.given() or before is not None or page.next is None or page.reach:
            return page, None
        return page, await admin.tally(matching, within=None if thorough else max(deadline - monotonic(), 0))

    page, tally = ask(read, **database)
    jobs = [page.by_id, *page.jobs] if page.by_id else page.jobs
    if as_json:
        print_json(jobs)
    else:
        headings = ["id", "name", "queue", "status", "tries", "when", "detail"]
        print_table(headings, map(_job_row, jobs), empty=_nothing(matching, page), trim=True)
    if page.reach:
        _note(f"{_looked(page.reach)} To go on, add --before {page.next}, or --all")
    elif page.next is not None:
        total = f"{'At least ' if tally.reach else ''}{tally.total:,} jobs match. " if tally else ""
        _note(f"{total}There are more: add --before {page.next}")
    elif page.jobs and matching.given() and before is None and not as_json:
        _note(f"{counted(len(page.jobs))} {'matches' if len(page.jobs) == 1 else 'match'}.")


def _job_row(job: JobSummary) -> tuple[object, ...]:
    when = job.finished_at or (job.started_at if job.status == Status.PROCESSING else None) or job.run_at
    detail = (job.last_error if job.status == Status.BURIED else None) or job.reason or job.preview
    tries = str(job.attempts) if job.max_attempts == MAX_COUNT else f"{job.attempts}/{job.max_attempts}"
    return str(job.id), job.name, job.queue, job.status, tries, relative(when), detail


def _nothing(matching: JobFilter, page: JobPage) -> str:
    if page.reach:
        return "No job matches so far."
    return "No job matches." + (" For a part of a name, use --name-contains." if matching.name else "")


@click.command()
@_status_option
@filter_options
@_all_option
@json_option
@database_options
def errors(matching: JobFilter, thorough: bool, as_json: bool, **database: Any) -> None:
    """Group buried and retrying jobs by class, error type and the place where it was raised."""
    page = ask(lambda admin: admin.errors(matching, within=None if thorough else ERRORS_TIME), **database)
    if as_json:
        print_json(page.groups)
    else:
        headings = [
            "count",
            "buried",
            "retrying",
            "name",
            "error",
            "place",
            "first seen",
            "last seen",
            "newest message",
        ]
        empty = "No failed job matches." if matching.given() else "No job is buried or being retried."
        print_table(headings, map(_group_row, page.groups), empty=empty, trim=True)
        for group in page.groups[:1]:
            options = ["--name", group.name, "--error-type", group.type, "--error-place", group.place]
            _note(f"To list or retry the first group, give those commands: {shlex.join(options)}")
    if page.reach:
        _note(f"{_looked(page.reach)} For the rest, add --all")


def _group_row(group: ErrorGroup) -> tuple[object, ...]:
    seen = relative(group.first_seen), relative(group.last_seen)
    return group.count, group.buried, group.retrying, group.name, group.type, group.place, *seen, group.message


def _looked(reach: Reach) -> str:
    return f"Looked back as far as job {reach.id}, dispatched at about {moment(reach.at)}."


def _note(text: str) -> None:
    """Standard output stays a table, or JSON, and nothing else."""
    click.echo(printable(text, MAX_COUNT), err=True)
