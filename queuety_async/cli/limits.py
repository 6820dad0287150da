"""The commands that show what holds jobs back: limits and blocked."""

from __future__ import annotations

from typing import Any

import click

from ..admin import Estimate, Limit, LimitDetail
from ..core.checks import printable
from .common import ask, database_options, json_option
from .output import print_fields, print_json, print_table, relative, span

ROWS_SHOWN = 100
HOLDERS_SHOWN = 3


@click.command()
@click.argument("search", default="")
@click.option("--limit", "-n", type=int, help="How many to show. [default: 100; as JSON, all]")
@click.option("--show", metavar="KEY", help="Show one limit in full, with its holders and its waiters by tenant.")
@click.option("--override", type=(str, int), metavar="KEY MAX", help="Use MAX in place of the code's, until removed.")
@click.option("--remove-override", metavar="KEY", help="Go back to the code's max.")
@click.option("--reopen", metavar="KEY", help="End this key's pauses, and forget its failures and any learned rate.")
@click.option("--reset", metavar="KEY", help="Forget this throttle's exceptions, and wake its waiters.")
@click.option("--kind", help="The middleware to act on, such as ConcurrencyLimited, if the key does not tell.")
@click.option("--window", type=float, metavar="SECONDS", help="The rate limit to act on, if the key does not tell.")
@json_option
@database_options
def limits(
    search: str,
    limit: int | None,
    show: str | None,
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
    if sum(action is not None for action in (show, override, remove_override, reopen, reset, search or None)) > 1:
        raise click.ClickException("give only one of SEARCH, --show, --override, --remove-override, --reopen, --reset")
    if show is not None:
        _show_one(ask(lambda admin: admin.limit(show, kind=kind, window=window), **database), as_json)
    elif override is not None:
        it = ask(lambda admin: admin.override_limit(*override, kind=kind, window=window), **database)
        click.echo(f"{it.kind} '{it.key}' now allows {it.rule}.")
    elif remove_override is not None:
        had_one = ask(lambda admin: admin.remove_override(remove_override, kind=kind, window=window), **database)
        click.echo(f"{'Removed the' if had_one else 'There was no'} override on '{printable(remove_override)}'.")
    elif window is not None or (kind is not None and reopen is None):
        raise click.ClickException("--kind and --window go with --show or an override, and --kind with --reopen")
    elif reopen is not None:
        ask(lambda admin: admin.reopen(reopen, kind=kind), **database)
        click.echo(f"Reopened '{printable(reopen)}'.")
    elif reset is not None:
        ask(lambda admin: admin.reset_throttle(reset), **database)
        click.echo(f"Reset the throttle '{printable(reset)}'.")
    else:
        _show_all(search, limit, as_json, database)


def _how_many(limit: int | None, as_json: bool) -> int:
    """A script would not notice that a list was cut short, so by default it gets all of it."""
    return limit if limit is not None else 1_000_000 if as_json else ROWS_SHOWN


def _show_all(search: str, limit: int | None, as_json: bool, database: dict[str, Any]) -> None:
    page = ask(lambda admin: admin.limits(search=search, limit=_how_many(limit, as_json)), **database)
    if as_json:
        print_json(page.limits)
    else:
        rows = [
            (it.kind, it.key, it.rule, it.used, holders(it), it.waiters, it.clears and _when(it.clears), opening(it))
            for it in page.limits
        ]
        headings = ["kind", "key", "rule", "used", "held by", "waiters", "clears", "opens"]
        print_table(headings, rows, empty="No limit in use matches." if search else "No limit or lock is in use.")
    if page.total > len(page.limits):
        click.echo(f"These are {len(page.limits):,} of {page.total:,}: give a search, or a higher --limit.", err=True)


def _show_one(detail: LimitDetail, as_json: bool) -> None:
    if as_json:
        return print_json(detail)
    it = detail.limit
    named = {"kind": it.kind, "key": it.key, "rule": it.rule, "used": f"{it.used:,}", "opens": opening(it)}
    print_fields(named | {"waiters": f"{it.waiters:,}", "clears": it.clears and estimate(it.clears)})
    if it.holders:
        click.echo()
        rows = [(str(holder), holder.name, holder.slots, span(holder.running_for)) for holder in it.holders]
        print_table(["held by", "name", "slots", "running for"], rows, empty="")
    if detail.tenants:
        click.echo()
        tenants = [(t.label, t.waiters, t.first_job and str(t.first_job)) for t in detail.tenants]
        print_table(["tenant", "waiters", "first job"], tenants, empty="")
    if detail.tenant_count > len(detail.tenants):
        click.echo(f"These are the {len(detail.tenants)} of {detail.tenant_count:,} tenants with the most waiters.")


def holders(limit: Limit) -> str | None:
    more = f" and {len(limit.holders) - HOLDERS_SHOWN:,} more" if limit.holders[HOLDERS_SHOWN:] else ""
    return ", ".join(map(str, limit.holders[:HOLDERS_SHOWN])) + more or None


def opening(limit: Limit) -> str:
    if limit.opens_in is None:
        when = "when a job ends" if limit.is_full else "open"
    else:
        when = f"{'within' if limit.is_lock and limit.state == 'full' else 'in'} {span(limit.opens_in)}"
    if limit.at_a_time and limit.state in ("probing", "probation"):
        return f"{when} ({limit.state}: {limit.at_a_time:,} at a time)"
    return f"{when} ({limit.state})" if limit.is_closed else when


def estimate(it: Estimate) -> str:
    return f"cannot be known: {it.basis}" if it.seconds is None else f"{_when(it)} ({it.basis})"


def _when(it: Estimate) -> str:
    return "unknown" if it.seconds is None else "in a moment" if it.seconds < 1 else f"in about {span(it.seconds)}"


@click.command()
@click.option("--limit", "-n", type=int, help=f"How many to show. [default: {ROWS_SHOWN}; as JSON, all]")
@json_option
@database_options
def blocked(limit: int | None, as_json: bool, **database: Any) -> None:
    """List the in_order keys that a buried job blocks."""
    page = ask(lambda admin: admin.blocked_keys(limit=_how_many(limit, as_json)), **database)
    if as_json:
        print_json(page.keys)
    else:
        rows = [(it.key, it.waiters, str(it.job), it.name, relative(it.since), it.error) for it in page.keys]
        print_table(["key", "waiters", "job", "name", "buried", "error"], rows, empty="No key is blocked.", trim=True)
        if rows:
            click.echo("\n`retry JOB` runs a buried job again, and `unblock KEY` lets the rest pass it.")
    if page.total > len(page.keys):
        click.echo(f"These are {len(page.keys):,} of {page.total:,}: give a higher --limit.", err=True)
