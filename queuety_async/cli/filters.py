"""The options that select jobs, which `list`, `errors`, `retry`, `cancel` and `purge` share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from ..admin import JobFilter
from ..admin.times import read_moment

Command = Callable[..., Any]

_OPTIONS = [
    click.option("--queue", "-q", help="Only the jobs of this queue."),
    click.option("--name", help="Only the jobs with this whole name, such as jobs.SendEmail."),
    click.option("--name-contains", metavar="TEXT", help="A part of the name, in any case."),
    click.option(
        "--where", "-w", multiple=True, metavar="FIELD=VALUE", help="A payload field at any depth. Repeatable."
    ),
    click.option("--text", help="A part of the payload, name, tenant, order key or last error, in any case."),
    click.option("--tenant", help="Only the jobs of this tenant."),
    click.option("--no-tenant", is_flag=True, help="Only the jobs that have no tenant."),
    click.option("--order-key", "--in-order", "order_key", metavar="KEY", help="Only the jobs of this in_order key."),
    click.option("--flow", type=int, metavar="ID", help="Only the jobs of this chain or batch."),
    click.option("--worker", type=int, metavar="ID", help="Only the jobs that this worker is running."),
    click.option("--waiting-at", "limit_key", metavar="KEY", help="Only the jobs that wait at this limit or lock."),
    click.option("--limit-kind", metavar="KIND", help="Its kind, such as RateLimited, if several have that key."),
    click.option("--error", metavar="TEXT", help="A part of the last error, in any case."),
    click.option("--error-type", metavar="TYPE", help="The last error's type, as `errors` shows it."),
    click.option("--error-place", metavar="PLACE", help="Where it was raised, as `errors` shows it."),
    click.option(
        "--since", metavar="TIME", help="Finished, or else dispatched, since 2030-01-31T09:00 (UTC) or 15m ago."
    ),
    click.option("--until", metavar="TIME", help="Finished, or else dispatched, before this."),
]


def status_option(choices: Sequence[str], help: str, default: Sequence[str] = ()) -> Callable[[Command], Command]:
    choice = click.Choice([str(each) for each in choices])
    return click.option("--status", "-s", multiple=True, type=choice, default=default, help=help)


def filter_options(command: Command) -> Command:
    """The command is passed `matching`, a `JobFilter`, in place of all of its options that are a filter's fields."""

    @wraps(command)
    def with_filter(**options: Any) -> Any:
        given = {each.name: options.pop(each.name, None) for each in fields(JobFilter)}
        if (words := options.pop("words", None)) is not None:
            if given["text"] is not None:
                raise click.UsageError("give the text once: either as an argument or with --text")
            given["text"] = words
        try:
            for name in "since", "until":
                given[name] = None if given[name] is None else read_moment(name, given[name])
            matching = JobFilter(**given)
        except ValueError as error:
            raise click.ClickException(str(error)) from None
        return command(matching=matching, **options)

    for option in reversed(_OPTIONS):
        with_filter = option(with_filter)
    return with_filter
