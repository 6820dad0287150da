"""The commands that change jobs and queues."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import click

from ..admin import Admin, JobDetail, JobFilter, NotFound, Selection
from ..admin.filters import RETRYABLE, UNFINISHED
from ..core.errors import JobNotFound
from ..core.info import Status
from ..flows import FlowStatus
from .common import ask, database_options, duration
from .filters import filter_options, status_option
from .output import counted

_ids_argument = click.argument("ids", nargs=-1, type=int, metavar="[ID]...")
_yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
_EXPLAINED = 5


@click.command()
@_ids_argument
@click.option("--buried", is_flag=True, help="Short for --status buried --yes.")
@click.option("--fresh", is_flag=True, help="Forget their finished steps, so that those run again too.")
@status_option(RETRYABLE, "Repeat for more. [default with a filter: buried]")
@filter_options
@_yes_option
@database_options
def retry(ids: tuple[int, ...], buried: bool, fresh: bool, matching: JobFilter, yes: bool, **database: Any) -> None:
    """Run buried, cancelled or skipped jobs again: those with these ids, or all that a filter matches.

    With --flow alone, run a failed batch or a blocked chain on to its end.
    """
    if buried:
        matching = replace(matching, status=[Status.BURIED, *(matching.status or ())])
    if _chose_ids(ids, matching, "--buried"):
        retry_ids = partial(Admin.retry, fresh=fresh)
        return ask(lambda admin: _act_on(admin, ids, retry_ids, "Retried", _why_not_retried), **database)
    if matching.flow is not None and len(matching.given()) == 1:
        return ask(partial(_retry_flow, matching.flow, fresh), **database)
    chosen = _confirmed("Retry", Admin.select_to_retry, matching, yes or buried, database)
    retried = ask(lambda admin: admin.retry_matching(chosen, fresh=fresh), **database)
    click.echo(f"Retried {counted(retried)}.")
    if retried < chosen.count:
        left = counted(chosen.count - retried)
        click.echo(f"Left {left} whose unique key an unfinished twin holds, or that had already come back.")


async def _retry_flow(id: int, fresh: bool, admin: Admin) -> None:
    flow = await admin.flow(id)
    if retried := await admin.retry_flow(id, fresh=fresh):
        now = await admin.flow(id)
        progress = f"{now.completed:,} of {now.total:,} completed"
        return click.echo(f"Retried {counted(retried)}. The {flow.kind} is {now.status}, with {progress}.")
    is_stuck = flow.can_retry or (flow.buried and flow.status != FlowStatus.CANCELLED)
    cause = "its buried jobs were purged, or have unfinished twins" if is_stuck else f"it is {flow.status}"
    raise click.ClickException(f"{flow.kind} {id} has nothing to retry: {cause}")


def _why_not_retried(job: JobDetail) -> str:
    status = job.info.status
    if status in (Status.CANCELLED, Status.SKIPPED) and job.flow and job.flow.kind == "chain":
        return f"is {status} and part of chain {job.flow.id}"
    if status.is_final and status != Status.COMPLETED:
        return "has an unfinished twin that holds its unique key"
    return _its_status(job)


def _its_status(job: JobDetail) -> str:
    return f"is {job.info.status}"


@click.command()
@click.argument("key")
@database_options
def unblock(key: str, **database: Any) -> None:
    """Let the jobs of an in_order key pass the buried one that blocks them."""
    if not ask(lambda admin: admin.unblock(key), **database):
        raise click.ClickException(f"no buried job blocks the key {key!r}; `inspect ID` shows a job's key")
    click.echo("Unblocked the key. Its buried job stays buried.")


@click.command()
@_ids_argument
@status_option([*UNFINISHED, "unfinished"], "Repeat for more. [default with a filter: unfinished]")
@filter_options
@_yes_option
@database_options
def cancel(ids: tuple[int, ...], matching: JobFilter, yes: bool, **database: Any) -> None:
    """Cancel jobs, running or not: those with these ids, or all that a filter matches."""
    if _chose_ids(ids, matching, "--status"):
        return ask(lambda admin: _act_on(admin, ids, Admin.cancel, "Cancelled", _its_status), **database)
    chosen = matching if yes else _confirmed("Cancel", Admin.select_to_cancel, matching, False, database)
    click.echo(f"Cancelled {counted(ask(lambda admin: admin.cancel_matching(chosen), **database))}.")


@click.command()
@status_option(
    [status for status in Status if status != Status.PROCESSING],
    "Repeat for more. [default: completed, skipped, cancelled]",
    default=["completed", "skipped", "cancelled"],
)
@filter_options
@click.option("--older-than", type=duration, help="Only jobs that finished, or were dispatched, this long ago: 7d.")
@_yes_option
@database_options
def purge(matching: JobFilter, yes: bool, **database: Any) -> None:
    """Delete jobs for good."""
    chosen = matching if yes else _confirmed("Delete", Admin.select_to_purge, matching, False, database)
    click.echo(f"Deleted {counted(ask(lambda admin: admin.purge(chosen), **database))}.")


@click.command()
@click.argument("queue")
@click.option("--force", is_flag=True, help="Pause it although no job or worker names it yet.")
@database_options
def pause(queue: str, force: bool, **database: Any) -> None:
    """Start no more of a queue's jobs. Running ones finish."""
    try:
        changed = ask(lambda admin: admin.pause(queue, force=force), **database)
    except NotFound as error:
        raise click.ClickException(f"{error}; to pause it ahead of time, add --force") from None
    click.echo(f"Paused {queue}." if changed else f"{queue} was already paused.")


@click.command()
@click.argument("queue")
@database_options
def resume(queue: str, **database: Any) -> None:
    """Let a paused queue's jobs start again."""
    changed = ask(lambda admin: admin.resume(queue), **database)
    click.echo(f"Resumed {queue}." if changed else f"{queue} was not paused.")


def _chose_ids(ids: Sequence[int], matching: JobFilter, option: str) -> bool:
    if bool(ids) == bool(matching.given()):
        raise click.UsageError(f"give either job ids, or {option} or another filter, such as --queue")
    return bool(ids)


async def _act_on(
    admin: Admin,
    ids: Sequence[int],
    action: Callable[[Admin, Sequence[int]], Awaitable[list[int]]],
    verb: str,
    why_not: Callable[[JobDetail], str],
) -> None:
    """Acts on those that it can, and fails with a line on the others."""
    done = await action(admin, ids)
    if done:
        click.echo(f"{verb} {counted(len(done))}.")
    left = sorted(set(ids).difference(done))
    causes = []
    for id in left[:_EXPLAINED]:
        try:
            causes.append(f"job {id} {why_not(await admin.job(id))}, so it cannot be {verb.lower()}")
        except JobNotFound:
            causes.append(f"there is no job {id}")
    if len(left) > _EXPLAINED:
        causes.append(f"{len(left) - _EXPLAINED:,} more were not {verb.lower()}")
    if causes:
        raise click.ClickException("; ".join(causes))


def _confirmed(
    verb: str,
    select: Callable[[Admin, JobFilter], Awaitable[Selection]],
    matching: JobFilter,
    yes: bool,
    database: dict[str, Any],
) -> Selection:
    """Count the jobs, and ask. The database is not kept open while the question waits."""
    chosen = ask(lambda admin: select(admin, matching), **database)
    try:
        if chosen.count and not yes:
            click.confirm(f"{verb} {chosen}?", abort=True, err=True)
    except click.Abort:
        raise click.ClickException("nothing was changed; to go ahead without being asked, add --yes") from None
    return chosen
