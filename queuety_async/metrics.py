"""Prometheus: what became of runs, how long they took and waited, and how deep the queues are."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial

import anyio

from .admin import Admin, QueueInfo
from .app import Queuety
from .core.checks import printable, whole_number
from .core.context import JobContext, open_apps
from .core.errors import ConfigurationError, QueuetyError, Signal
from .core.info import Status
from .worker.outcome import Outcome

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, start_http_server
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector

    from .siblings import SiblingTotals
except ImportError as error:
    raise ImportError('metrics need the "prometheus" extra: pip install ".[prometheus]"') from error

log = logging.getLogger("queuety_async")

BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
OTHER = "(other)"
READ_TIMEOUT = 5.0


def instrument(
    app: Queuety,
    *,
    port: int | None = None,
    host: str = "127.0.0.1",
    registry: CollectorRegistry = REGISTRY,
    max_labels: int = 100,
) -> None:
    """Add the app's metrics to `registry`. With `port`, also serve them for as long as a worker runs.

    Without `port`, each process of a web server such as uvicorn reports the runs of them all.
    Under `worker --processes N`, the processes take `port` and the N - 1 ports after it. Past `max_labels`
    queues, or kinds of middleware, the rest share the label "(other)". Raises `ConfigurationError` if the
    registry has these metrics already; so does a worker that cannot listen.
    """
    if port is not None:
        whole_number("port", port, 1, 65535)
    queues = _Labels(whole_number("max_labels", max_labels))
    try:
        registry.register(_Depths(app, queues))
    except ValueError:
        raise ConfigurationError("this registry has an app's metrics already: give each app its own") from None
    if port is None:
        totals = SiblingTotals(own := CollectorRegistry(), app.schema)
        app.observers.append(_Runs(own, queues, _Labels(max_labels)))
        registry.register(totals)
        app.worker_lifespan(totals.keep_published)
    else:
        app.observers.append(_Runs(registry, queues, _Labels(max_labels)))
        app.worker_lifespan(partial(_serve, host, port, registry))


class _Labels:
    """Queues may be named after tenants, and Prometheus keeps a series for every value that it has seen."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: set[str] = set()

    def __call__(self, value: str) -> str:
        if len(self._known) < self._most:
            self._known.add(value)
        return value if value in self._known else OTHER


class _Runs:
    """An observer. Job names need no bound, since a worker runs only the classes that its code defines."""

    def __init__(self, registry: CollectorRegistry, queues: _Labels, layers: _Labels) -> None:
        self._queues = queues
        self._layers = layers
        # The label is not "job", which Prometheus keeps for the scrape's own name.
        runs = Counter("queuety_runs", "Runs of jobs, by outcome.", ["queue", "name", "outcome"], registry=registry)
        refusals = Counter(
            "queuety_refusals", "Runs that a middleware turned away.", ["name", "middleware"], registry=registry
        )
        ran = Histogram("queuety_run_seconds", "How long runs took.", ["name"], registry=registry, buckets=BUCKETS)
        waited = Histogram(
            "queuety_wait_seconds",
            "From when a job was due until it ran.",
            ["queue"],
            registry=registry,
            buckets=BUCKETS,
        )
        self._runs, self._refusals = cache(runs.labels), cache(refusals.labels)
        self._ran, self._waited = cache(ran.labels), cache(waited.labels)

    def __call__(self, run: JobContext, outcome: Outcome, seconds: float) -> None:
        queue = self._queues(run.queue)
        self._runs(queue, run.name, outcome.kind).inc()
        if run.started:
            self._ran(run.name).observe(seconds)
            self._waited(queue).observe(run.waited)
        elif run.stopped_by and _is_refusal(outcome):
            self._refusals(run.name, self._layers(printable(run.stopped_by))).inc()


def _is_refusal(outcome: Outcome) -> bool:
    """As opposed to a run that was interrupted, or broke, on its way through a layer."""
    return outcome.kind in ("waiting", "deferred", "skipped") or isinstance(outcome.error, Signal)


class _Depths(Collector):
    """Asks the database when scraped, so that it costs nothing in between."""

    def __init__(self, app: Queuety, queues: _Labels) -> None:
        self._admin = Admin(app, polling=True)
        self._queues = queues
        self._reading: Future[list[QueueInfo] | None] | None = None

    def describe(self) -> Iterable[GaugeMetricFamily]:
        return self._families([])

    def collect(self) -> Iterable[GaugeMetricFamily]:
        loop = open_apps.get(self._admin.app)
        # The database's figures are the same for every process, so only the first of a worker's asks.
        if loop is None or _process_index():
            return []
        previous = reading = self._reading
        if reading is None or reading.done():
            reading = self._reading = asyncio.run_coroutine_threadsafe(self._read(), loop)
        queues = None
        if _is_running_here(loop):  # Waiting would block the very loop that has to answer.
            if previous and previous.done() and not previous.cancelled():
                queues = previous.result()
        else:
            with suppress(TimeoutError):
                queues = reading.result(READ_TIMEOUT)
        return [] if queues is None else self._families(queues)

    async def _read(self) -> list[QueueInfo] | None:
        try:
            return await self._admin.queues()
        except QueuetyError as error:
            log.warning("the queue gauges are left out of this scrape: %s", error)
            return None

    def _families(self, queues: list[QueueInfo]) -> list[GaugeMetricFamily]:
        jobs = GaugeMetricFamily("queuety_jobs", "Jobs in the database.", labels=["queue", "status"])
        due = GaugeMetricFamily("queuety_due_jobs", "Pending jobs whose time has come.", labels=["queue"])
        age = GaugeMetricFamily("queuety_oldest_due_seconds", "The longest wait of a due job.", labels=["queue"])
        paused = GaugeMetricFamily("queuety_paused", "1 if the queue is paused.", labels=["queue"])
        groups: dict[str, list[QueueInfo]] = {}
        for queue in sorted(queues, key=lambda queue: -queue.due):
            groups.setdefault(self._queues(queue.name), []).append(queue)
        for label, group in groups.items():
            for status in Status:
                jobs.add_metric([label, status.value], sum(queue.counts[status] for queue in group))
            due.add_metric([label], sum(queue.due for queue in group))
            age.add_metric([label], max(queue.oldest_due or 0 for queue in group))
            paused.add_metric([label], any(queue.paused for queue in group))
        return [jobs, due, age, paused]


async def _serve(host: str, first_port: int, registry: CollectorRegistry, app: Queuety) -> AsyncIterator[None]:
    port = first_port + _process_index()
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"cannot serve metrics on {host}:{port}: {error}; give each worker its own port"
        ) from None
    log.info("metrics are at http://%s:%d/metrics", host, port)
    with server:
        try:
            yield
        finally:
            await anyio.to_thread.run_sync(server.shutdown)


def _process_index() -> int:
    return int(os.environ.get("QUEUETY_PROCESS_INDEX", 0))


def _is_running_here(loop: asyncio.AbstractEventLoop) -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop() is loop
    return False
