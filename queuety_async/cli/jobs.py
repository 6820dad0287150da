"""The commands that show a job, and chains and batches."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any

import click
import msgspec

from ..admin import FlowSummary, JobDetail
from ..core.checks import MAX_COUNT
from ..core.info import JobInfo, Status, StepInfo
from ..flows import FlowInfo
from .common import ask, database_options, json_option, page_options
from .limits import estimate, holders, opening
from .output import moment, print_block, print_fields, print_json, print_table, relative, span

STEPS_SHOWN = 50
CHILDREN_SHOWN = 5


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
    blocks = detail.blocked if job.status == Status.BURIED else None
    return {
        "id": job.id,
        "name": job.name,
        "queue": job.queue,
        "tenant": job.tenant,
        "in order": job.in_order,
        "status": job.status,
        "reason": job.reason,
        "starts": detail.starts and estimate(detail.starts),
        "blocks": blocks and f"{blocks.waiters:,} later jobs of its order key; retry it, or `unblock` the key",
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
@page_options
@json_option
@database_options
def flows(as_json: bool, dsn: str | None, schema: str | None, **page: Any) -> None:
    """List chains and batches, newest first."""
    found = ask(lambda admin: admin.flows(**page), dsn, schema)
    if as_json:
        return print_json(found)
    headings = ["id", "kind", "name", "status", "jobs", "completed", "buried", "unfinished", "created"]
    print_table(headings, map(_flow_row, found), empty="There are no chains or batches.")


def _flow_row(flow: FlowSummary) -> tuple[object, ...]:
    status = ", ".join([flow.status, *(f"its {role} is buried" for role in flow.buried_callbacks)])
    counts = flow.total, flow.completed, flow.buried, flow.unfinished
    return str(flow.id), flow.kind, flow.name, status, *counts, relative(flow.created_at)
