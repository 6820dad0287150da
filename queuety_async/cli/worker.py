from __future__ import annotations

import logging

import click

from .common import database_options, load_app
from .process import run_worker


@click.command()
@click.argument("module", required=False, metavar="[MODULE[:ATTR]]")
@click.option("--queue", "-q", "queues", multiple=True, help="A queue to serve; repeat for more. [default: all]")
@click.option("--concurrency", "-c", default=100, show_default=True, help="How many jobs run at once.")
@click.option("--job-timeout", default=300.0, show_default=True, help="Seconds that a job may run.")
@click.option("--shutdown-grace", default=25.0, show_default=True, help="Seconds for jobs to finish at shutdown.")
@click.option("--drain", is_flag=True, help="Exit once no job is due, waiting or running.")
@click.option(
    "--log-level", default="info", show_default=True, type=click.Choice(["debug", "info", "warning", "error"])
)
@database_options
@click.option("--direct-dsn", help="A way around the pooler, if --dsn leads to one. [default: $QUEUETY_DIRECT_DSN]")
def worker(
    module: str | None,
    queues: tuple[str, ...],
    concurrency: int,
    job_timeout: float,
    shutdown_grace: float,
    drain: bool,
    log_level: str,
    dsn: str | None,
    schema: str | None,
    direct_dsn: str | None,
) -> None:
    """Run the jobs that MODULE defines. It defaults to $QUEUETY_APP, then to "jobs"."""
    app = load_app(module, dsn, schema)
    app.direct_dsn = direct_dsn or app.direct_dsn
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("queuety_async").setLevel(log_level.upper())
    try:
        service = app.worker(queues or None, concurrency, job_timeout, shutdown_grace)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    run_worker(service, drain=drain)
