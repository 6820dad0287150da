"""The commands that change jobs and queues."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import click

from ..admin import Admin, JobDetail, NotFound
from ..core.errors import JobNotFound
from ..core.info import Status
from .common import ask, database_options, duration, filter_options
from .output import counted

_yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
_EXPLAINED = 5


@click.command()
@click.argument("ids", nargs=-1, type=int, metavar="[ID]...")
@click.option("--buried", is_flag=True, help="Retry every buried job, or those that --queue and --name select.")
@click.option("--fresh", is_flag=True, help="Forget their finished steps, so that those run again too.")
@filter_options
@database_options
def retry(ids: tuple[int, ...], buried: bool, fresh: bool, dsn: str | None, schema: str | None, **where: Any) -> None:
    """Run buried, cancelled or skipped jobs again."""
    if _chose_ids(ids, buried, "--buried", where):
        return ask(
            lambda admin: _act_on(admin, ids, partial(admin.retry, fresh=fresh), "Retried", _why_not_retried),
            dsn,
            schema,
        )
    ask(lambda admin: _retry_buried(admin, where, fresh), dsn, schema)


async def _retry_buried(admin: Admin, where: dict[str, Any], fresh: bool) -> None:
    buried = await admin.count(status=Status.BURIED, **where)
    retried = await admin.retry_buried(**where, fresh=fresh)
    click.echo(f"Retried {counted(retried)}.")
    if retried < buried:
        click.echo(f"Left {counted(buried - retried)} whose unique key an unfinished twin holds.")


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
@click.argument("ids", nargs=-1, type=int, metavar="[ID]...")
@click.option(
    "--status",
    "-s",
    "statuses",
    multiple=True,
    type=click.Choice([status.value for status in Status if not status.is_final]),
    help="Cancel every job with this status, or those that --queue and --name select. Repeat for more.",
)
@filter_options
@_yes_option
@database_options
def cancel(
    ids: tuple[int, ...], statuses: tuple[str, ...], yes: bool, dsn: str | None, schema: str | None, **where: Any
) -> None:
    """Cancel jobs, running or not."""
    if _chose_ids(ids, bool(statuses), "--status", where):
        return ask(lambda admin: _act_on(admin, ids, admin.cancel, "Cancelled", _its_status), dsn, schema)
    click.echo(f"Cancelled {counted(_in_bulk(Admin.cancel_all, 'Cancel', statuses, where, yes, dsn, schema))}.")


@click.command()
@click.option(
    "--status",
    "-s",
    "statuses",
    multiple=True,
    type=click.Choice([status.value for status in Status if status != Status.PROCESSING]),
    default=["completed", "skipped", "cancelled"],
    show_default=True,
    help="Repeat for more.",
)
@filter_options
@click.option("--older-than", type=duration, help="Only jobs that finished, or were dispatched, this long ago: 7d.")
@_yes_option
@database_options
def purge(statuses: tuple[str, ...], yes: bool, dsn: str | None, schema: str | None, **where: Any) -> None:
    """Delete jobs for good."""
    click.echo(f"Deleted {counted(_in_bulk(Admin.purge, 'Delete', statuses, where, yes, dsn, schema))}.")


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


def _chose_ids(ids: Sequence[int], in_bulk: bool, option: str, where: dict[str, Any]) -> bool:
    if bool(ids) == in_bulk or (ids and any(value is not None for value in where.values())):
        raise click.UsageError(f"give either job ids, or {option} with any of --queue and --name")
    return bool(ids)


async def _act_on(
    admin: Admin,
    ids: Sequence[int],
    action: Callable[[Sequence[int]], Awaitable[list[int]]],
    verb: str,
    why_not: Callable[[JobDetail], str],
) -> None:
    """Acts on those that it can, and fails with a line on the others."""
    done = await action(ids)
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


def _in_bulk(
    action: Callable[..., Awaitable[int]],
    verb: str,
    statuses: Sequence[str],
    where: dict[str, Any],
    yes: bool,
    *database: str | None,
) -> int:
    async def each(method: Callable[..., Awaitable[int]], admin: Admin) -> dict[str, int]:
        return {status: await method(admin, status=status, **where) for status in dict.fromkeys(statuses)}

    if not yes:
        counts = ask(lambda admin: each(Admin.count, admin), *database)
        if not any(counts.values()):
            return 0
        parts = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
        try:
            click.confirm(f"{verb} {counted(sum(counts.values()))} ({parts})?", abort=True, err=True)
        except click.Abort:
            raise click.ClickException("nothing was changed; to go ahead without being asked, add --yes") from None
    return sum(ask(lambda admin: each(action, admin), *database).values())
