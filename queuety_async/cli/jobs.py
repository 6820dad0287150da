"""The commands that show jobs: list, inspect and flows."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any

import click
import msgspec

from ..admin import JobDetail, JobSummary
from ..core.checks import MAX_COUNT
from ..core.info import JobInfo, Status, StepInfo
from ..flows import FlowInfo
from .common import F, ask, database_options, filter_options, json_option
from .output import moment, print_block, print_fields, print_json, print_table, relative, span
from .overview import holders, opening

STEPS_SHOWN = 50
CHILDREN_SHOWN = 5


def _page_options(command: F) -> F:
    limit = click.option("--limit", "-n", default=50, show_default=True, help="How many to show, up to 10,000.")
    before = click.option("--before", type=int, metavar="ID", help="Start below this id, to get the next page.")
    return limit(before(command))


@click.command("list")
@click.option("--status", "-s", metavar="STATUS", help=f"One of {', '.join(Status)}.")
@filter_options
@_page_options
@json_option
@database_options
def list_jobs(as_json: bool, dsn: str | None, schema: str | None, **query: Any) -> None:
    """List jobs, newest first."""
    page = ask(lambda admin: admin.jobs(**query), dsn, schema)
    if as_json:
        print_json(page.jobs)
    else:
        headings = ["id", "name", "queue", "status", "tries", "when", "detail"]
        print_table(headings, map(_row, page.jobs), empty="No job matches.", trim=True)
    if page.next is not None:
        click.echo(f"There are more: add --before {page.next}", err=True)


def _row(job: JobSummary) -> tuple[object, ...]:
    when = job.finished_at or (job.started_at if job.status == Status.PROCESSING else None) or job.run_at
    detail = (job.last_error if job.status == Status.BURIED else None) or job.reason or job.preview
    tries = str(job.attempts) if job.max_attempts == MAX_COUNT else f"{job.attempts}/{job.max_attempts}"
    return str(job.id), job.name, job.queue, job.status, tries, relative(when), detail


@click.command()
@click.argument("id", type=int)
@json_option
@database_options
def inspect(id: int, as_json: bool, **database: Any) -> None:
    """Show a job: its payload, why it waits, its steps, and its errors."""
    detail = ask(lambda admin: admin.job(id), **database)
    job = detail.info
    if as_json:
        fields = msgspec.to_builtins(detail)
        return print_json(fields.pop("info") | fields)
    print_fields(_fields(detail))
    print_block("Payload", json.dumps(job.payload, indent=2, ensure_ascii=False))
    if job.result is not None:
        print_block("Result", json.dumps(job.result, indent=2, ensure_ascii=False))
    if job.steps:
        _print_steps(job.steps)
    for error in job.errors:
        print_block(f"Attempt {error.attempt} failed at {moment(error.at)}", error.traceback or str(error))


def _print_steps(steps: list[StepInfo]) -> None:
    click.echo()
    rows = [
        (s.name, s.kind, s.status, relative(s.finished_at or s.started_at), _step_detail(s))
        for s in steps[-STEPS_SHOWN:]
    ]
    print_table(["step", "kind", "status", "when", "detail"], rows, empty="", trim=True)
    if len(steps) > STEPS_SHOWN:
        click.echo(f"These are the last {STEPS_SHOWN} of {len(steps):,} steps: add --json for all.")


def _step_detail(step: StepInfo) -> str:
    if step.children:
        ids = ", ".join(map(str, step.children[:CHILDREN_SHOWN])) + (", …" if step.children[CHILDREN_SHOWN:] else "")
        return f"{step.children_ended:,} of {len(step.children):,} ended: {ids}"
    return f"until {_when(step.due_at)}" if step.due_at and step.status == "waiting" else ""


def _fields(detail: JobDetail) -> dict[str, object]:
    job, limit = detail.info, detail.limit
    return {
        "id": job.id,
        "name": job.name,
        "queue": job.queue,
        "tenant": job.tenant,
        "in order": job.in_order,
        "status": job.status,
        "reason": job.reason,
        "limit": limit and f"{limit.used:,} used, {limit.waiters:,} waiting",
        "held by": limit and holders(limit),
        "opens": limit and opening(limit),
        "part of": detail.flow and _flow(detail.flow),
        "parent": job.parent and f"job {job.parent}",
        "priority": job.priority,
        "attempts": job.attempts if job.max_attempts == MAX_COUNT else f"{job.attempts} of {job.max_attempts}",
        "deferrals": job.deferrals or None,
        "retry for": span(job.retry_for),
        "worker": job.worker,
        "progress": _progress(job),
        "created": moment(job.created_at),
        "due": _when(job.run_at),
        "expires": job.expires_at and _when(job.expires_at),
        "started": moment(job.started_at),
        "finished": moment(job.finished_at),
    }


def _when(at: datetime) -> str:
    return f"{moment(at)} ({relative(at)})"


def _progress(job: JobInfo) -> str | None:
    if (progress := job.progress) is None:
        return None
    total = "" if progress.total is None else f" of {progress.total:,.15g}"
    return f"{progress.done:,.15g}{total}" + (f": {progress.message}" if progress.message else "")


def _flow(flow: FlowInfo) -> str:
    return f"{flow.kind} {flow.id} ({flow.name}): {flow.status}, {flow.completed:,} of {flow.total:,} completed"


@click.command()
@_page_options
@json_option
@database_options
def flows(as_json: bool, dsn: str | None, schema: str | None, **page: Any) -> None:
    """List chains and batches, newest first."""
    found = ask(lambda admin: admin.flows(**page), dsn, schema)
    if as_json:
        return print_json(found)
    rows = [
        (str(f.id), f.kind, f.name, f.status, f.total, f.completed, f.buried, f.unfinished, relative(f.created_at))
        for f in found
    ]
    headings = ["id", "kind", "name", "status", "jobs", "completed", "buried", "unfinished", "created"]
    print_table(headings, rows, empty="There are no chains or batches.")
