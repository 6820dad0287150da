from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

import click

from ..app import Queuety
from ..client.ref import JobRef
from ..client.rows import Options
from ..core.job import Job, registry
from ..core.options import DispatchOptions
from .common import database_options, duration, json_option, load_app
from .fields import read_job
from .output import counted, print_json

if TYPE_CHECKING:
    from rich.progress import Progress


def _expiry(text: str) -> float | datetime:
    """An option's type: seconds, or a time."""
    with suppress(click.BadParameter):
        return duration(text)
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not a duration such as 15m, nor a time such as 2030-01-31T09:00Z"
        ) from None


@click.command()
@click.argument("name")
@click.argument("fields", required=False, metavar="[JSON]")
@click.option("--queue", "-q", help="In place of the class's queue.")
@click.option("--priority", type=int, help="In place of the class's priority. Higher goes first.")
@click.option("--max-attempts", type=int, help="In place of the class's number of attempts.")
@click.option("--delay", type=duration, help="Start no sooner than this from now: 90s, 15m, 12h or 7d.")
@click.option("--at", type=datetime.fromisoformat, metavar="TIME", help="Start no sooner than 2030-01-31T09:00Z.")
@click.option("--tenant", metavar="TEXT", help="Whose job it is. Tenants take turns.")
@click.option("--in-order", metavar="KEY", help="Jobs with this key run one at a time, in the order of dispatch.")
@click.option(
    "--block-on-burial/--no-block-on-burial", default=None, help="Whether its burial blocks the rest of its key."
)
@click.option("--retry-for", type=duration, help="Retry until this long after it is first due: 15m, 12h or 7d.")
@click.option("--expires", type=_expiry, metavar="DURATION|TIME", help="Do not start after 15m, or 2030-01-31T09:00Z.")
@click.option("--unique", is_flag=True, help="Store no job whose twin is still unfinished.")
@json_option
@database_options
def dispatch(name: str, fields: str | None, as_json: bool, dsn: str | None, schema: str | None, **given: Any) -> None:
    """Store a job, or one for each line of standard input.

    NAME is the job's name, or just its class's. JSON is an object of its fields. Without it, or with "-",
    each line of standard input is one such object. If any line is bad, nothing is stored.
    """
    options = cast(DispatchOptions, given)
    try:
        Options(options)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    app = load_app(None, dsn, schema)
    kind = _class_named(name)
    if fields == "-" or (fields is None and not sys.stdin.isatty()):
        lines = sys.stdin.buffer.read().removeprefix(b"\xef\xbb\xbf").splitlines()
        if fields is None and not any(map(bytes.strip, lines)):
            raise click.ClickException("standard input is empty: give the job's fields as JSON, if only '{}'")
        with _progress_bar() as progress:
            numbered = progress.track(enumerate(lines, 1), len(lines), description="Checking")
            jobs = [_read(kind, line, f"line {number}") for number, line in numbered if line.strip()]
            progress.add_task("Storing", total=None)
            refs = asyncio.run(_store(app, jobs, options))
    else:
        refs = asyncio.run(_store(app, [_read(kind, os.fsencode(fields or "{}"), "the JSON")], options))
    _report(refs, as_json)


def _class_named(name: str) -> type[Job]:
    if name in registry:
        return registry[name]
    found = [full for full, kind in registry.items() if name == kind.__name__ or full.endswith(f".{name}")]
    if len(found) > 1:
        raise click.ClickException(f"{name!r} could be any of {', '.join(sorted(found))}: give the whole name")
    if not found:
        raise click.ClickException(
            f"no job is named {name!r}; the app defines: {', '.join(sorted(registry)) or 'none'}"
        )
    return registry[found[0]]


def _read(kind: type[Job], data: bytes, place: str) -> Job:
    try:
        return read_job(kind, data)
    except ValueError as error:
        raise click.ClickException(f"{place}: {error}. Nothing was stored.") from None
    except Exception as error:
        error.add_note(f"This was raised for {place}. Nothing was stored.")
        raise


async def _store(app: Queuety, jobs: list[Job], options: DispatchOptions) -> list[JobRef[Any]]:
    async with app:
        try:
            return await app.dispatch_many(jobs, **options)
        except ValueError as error:  # A class's template for its tenant or its order key may fail on these fields.
            raise click.ClickException(f"{error}. Nothing was stored.") from None


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        yield progress


def _report(refs: list[JobRef[Any]], as_json: bool) -> None:
    created = sum(ref.created for ref in refs)
    if as_json:
        print_json([{"id": ref.id, "created": ref.created} for ref in refs])
    elif len(refs) == 1:
        click.echo(f"Dispatched job {refs[0].id}." if created else f"Job {refs[0].id} is already there.")
    else:
        twins = f", and found {len(refs) - created:,} already there" if created < len(refs) else ""
        click.echo(f"Dispatched {counted(created)}{twins}.")
