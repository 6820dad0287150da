from __future__ import annotations

import click

from ..worker.thread_pool import DEFAULT_THREADS
from . import logs
from .common import database_options, load_app
from .process import run_worker
from .reload import reload_on_change
from .supervisor import SupervisedWorker, attach_to_supervisor, supervise


@click.command()
@click.argument("module", required=False, metavar="[MODULE[:ATTR]]")
@click.option("--queue", "-q", "queues", multiple=True, help="A queue to serve; repeat for more. [default: all]")
@click.option("--concurrency", "-c", default=100, show_default=True, help="How many jobs run at once in a process.")
@click.option(
    "--threads", default=DEFAULT_THREADS, show_default=True, help="How many of those may be in a `def handle`."
)
@click.option(
    "--processes", "-p", type=click.IntRange(1, 1024), metavar="N", help="Run N workers, and restart any that dies."
)
@click.option("--job-timeout", default=300.0, show_default=True, help="Seconds that a job may run.")
@click.option("--shutdown-grace", default=25.0, show_default=True, help="Seconds for jobs to finish at shutdown.")
@click.option("--drain", is_flag=True, help="Exit once no job is due, waiting or running.")
@click.option("--reload", is_flag=True, help="For development: restart when a Python file in this folder changes.")
@click.option(
    "--log-level", default="info", show_default=True, type=click.Choice(["debug", "info", "warning", "error"])
)
@click.option("--log-format", default="text", show_default=True, type=click.Choice(["text", "json"]))
@database_options
@click.option("--direct-dsn", help="A way around the pooler, if --dsn leads to one. [default: $QUEUETY_DIRECT_DSN]")
def worker(
    module: str | None,
    queues: tuple[str, ...],
    concurrency: int,
    threads: int,
    processes: int | None,
    job_timeout: float,
    shutdown_grace: float,
    drain: bool,
    reload: bool,
    log_level: str,
    log_format: str,
    dsn: str | None,
    schema: str | None,
    direct_dsn: str | None,
) -> None:
    """Run the jobs that MODULE defines.

    MODULE is imported from the current folder. It defaults to $QUEUETY_APP, then to the Django project,
    then to "jobs".
    """
    parent = attach_to_supervisor()
    if reload and drain:
        raise click.UsageError("--reload keeps running and --drain exits: give one of them")
    if (processes or reload) and parent is None:
        logs.configure(log_level, log_format, with_pid=True)
        if reload or not processes:
            raise SystemExit(reload_on_change(processes or 1, shutdown_grace=shutdown_grace))
        raise SystemExit(supervise(processes, drain=drain, shutdown_grace=shutdown_grace))
    app = load_app(module, dsn, schema)
    app.direct_dsn = direct_dsn or app.direct_dsn
    logs.configure(log_level, log_format, with_pid=parent is not None)
    settings = queues or None, concurrency, job_timeout, shutdown_grace, threads
    try:
        service = app.worker(*settings) if parent is None else SupervisedWorker(parent, app, *settings)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    run_worker(service, drain=drain)
