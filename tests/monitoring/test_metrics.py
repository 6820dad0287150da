"""Prometheus metrics, read as a scraper reads them."""

import asyncio
import os
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from queuety_async import ConfigurationError, Job, Queuety, Skip, metrics
from queuety_async.admin import Admin
from queuety_async.middleware import RateLimited, Timeout, UniqueJob
from tests.support import eventually, has_counts, held_until, sql


async def weekdays_only(job, next):
    pass


LAYERS = {
    "": [],
    "rate": [Timeout(60), RateLimited(1, 3600)],
    "spend": [RateLimited(1, 3600, "spend", spend_attempt=True)],
    "brief": [RateLimited(1, 0.5)],
    "lock": [UniqueJob()],
    "own": [weekdays_only],
}


class Counted(Job, name="counted", max_attempts=1, backoff=0):
    does: str = ""
    under: str = ""

    def middleware(self):
        return LAYERS[self.under]

    async def handle(self):
        match self.does:
            case "fail":
                raise ValueError("no")
            case "skip":
                raise Skip
            case "sleep":
                await asyncio.sleep(0.11)
            case "hold":
                await held_until()


if port := os.environ.get("TEST_METRICS_PORT"):
    served_app = Queuety()
    metrics.instrument(served_app, port=int(port))


class Scrape:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def by(self, label, metric, **labels):
        found = [s for s in self.samples if s.name == f"queuety_{metric}" and labels.items() <= s.labels.items()]
        return {s.labels[label]: s.value for s in found}


async def scrape(registry):
    return Scrape((await asyncio.to_thread(generate_latest, registry)).decode())


async def scrape_port(port):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        return Scrape((await client.get(f"http://127.0.0.1:{port}/metrics")).text)


def free_ports(count=1):
    while True:
        with suppress(OSError), ExitStack() as stack:
            first = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for n in range(1, count):
                stack.enter_context(socket.create_server(("127.0.0.1", first + n)))
            return first


@pytest.fixture
def registry(app):
    registry = CollectorRegistry()
    metrics.instrument(app, registry=registry, max_labels=3)
    return registry


async def test_outcomes_and_times_are_counted(app, registry):
    await app.dispatch_many([Counted("sleep"), Counted("fail"), Counted("skip")], max_attempts=2)
    await sql(app, "UPDATE queuety.live SET run_at = run_at - interval '100 s' WHERE payload LIKE '%sleep%'")
    await app.worker().drain()
    seen = await scrape(registry)
    outcomes = seen.by("outcome", "runs_total", queue="default", name="counted")
    assert outcomes == {"completed": 1, "failed": 1, "buried": 1, "skipped": 1}
    assert seen.by("name", "run_seconds_count") == {"counted": 4}
    assert seen.by("name", "run_seconds_sum")["counted"] >= 0.1
    assert seen.by("queue", "wait_seconds_sum")["default"] >= 100
    assert seen.by("middleware", "refusals_total") == {}


async def test_refusals_name_their_middleware_and_are_not_timed(app, registry, journal):
    jobs = [Counted(under="rate"), Counted(under="spend"), Counted("hold", "lock"), Counted(under="own")]
    await app.dispatch_many(jobs * 2)
    async with app.worker():
        await has_counts(app, completed=2, waiting=1, buried=1, processing=1, skipped=3)
        seen = await scrape(registry)
        journal.release()
    assert seen.by("middleware", "refusals_total") == {"RateLimited": 2, "UniqueJob": 1, "weekdays_only": 2}
    assert seen.by("name", "run_seconds_count") == {"counted": 2}


async def test_the_wait_includes_time_spent_at_a_limit(app, registry):
    await app.dispatch_many([Counted(under="brief")] * 2)
    await app.worker().drain()
    assert (await scrape(registry)).by("queue", "wait_seconds_sum")["default"] >= 0.5


async def test_gauges_show_depth_age_and_pauses_with_no_worker(app, registry):
    await app.dispatch_many([Counted(), Counted()], queue="mail")
    await sql(app, "UPDATE queuety.live SET run_at = run_at - interval '100 s'")
    await Counted().dispatch(queue="mail", delay=3600)
    await Admin(app).pause("idle", force=True)
    seen = await scrape(registry)
    assert seen.by("queue", "jobs", status="pending") == {"mail": 3, "idle": 0}
    assert seen.by("queue", "due_jobs") == {"mail": 2, "idle": 0}
    assert 100 <= seen.by("queue", "oldest_due_seconds")["mail"] < 200
    assert seen.by("queue", "paused") == {"mail": 0, "idle": 1}


async def test_a_queue_per_tenant_makes_a_bounded_number_of_series(app, registry):
    for n in range(20):
        await Counted().dispatch(queue=f'tenant "{n}"')
    await app.worker().drain()
    seen = await scrape(registry)
    for found in seen.by("queue", "runs_total"), seen.by("queue", "jobs", status="completed"):
        assert (len(found), found["(other)"]) == (4, 17)


async def test_a_scrape_on_the_apps_own_loop_gets_the_previous_reading(app, registry):
    await Counted().dispatch()
    assert registry.get_sample_value("queuety_due_jobs", {"queue": "default"}) is None
    assert await eventually(lambda: registry.get_sample_value("queuety_due_jobs", {"queue": "default"})) == 1


async def test_counters_are_served_when_the_gauges_cannot_be_read(app, registry, caplog):
    await Counted().dispatch()
    await app.worker().drain()
    await sql(app, "DROP TABLE queuety.live CASCADE")
    seen = await scrape(registry)
    assert (seen.by("outcome", "runs_total"), seen.by("queue", "jobs")) == ({"completed": 1}, {})
    assert "gauges are left out" in caplog.text


async def test_the_port_is_open_only_while_a_worker_runs(app):
    port = free_ports()
    metrics.instrument(app, port=port, registry=CollectorRegistry())
    await Counted().dispatch()
    async with app.worker():
        await app.worker().drain()
        assert (await scrape_port(port)).by("outcome", "runs_total") == {"completed": 1}
    with socket.create_server(("127.0.0.1", port)), pytest.raises(ConfigurationError, match="its own port"):
        await app.worker().drain()


async def test_each_process_of_a_worker_serves_on_its_own_port(app, workers):
    port = free_ports(2)
    process = workers.spawn("--processes", "2", env={"TEST_METRICS_PORT": str(port)})
    await eventually(lambda: process.log.count("started with concurrency") == 2, 60)
    await app.dispatch_many([Counted()] * 300)
    await has_counts(app, completed=300)
    first, second = await scrape_port(port), await scrape_port(port + 1)
    assert sum(seen.by("outcome", "runs_total").get("completed", 0) for seen in (first, second)) == 300
    assert (first.by("queue", "due_jobs"), second.by("queue", "due_jobs")) == ({"default": 0}, {})
    process.terminate()
    assert await process.exited() == 0


def test_bad_arguments_are_named_and_change_nothing():
    app, registry = Queuety(), CollectorRegistry()
    with pytest.raises(TypeError, match="port"):
        metrics.instrument(app, port="9464", registry=registry)
    metrics.instrument(app, registry=registry)
    with pytest.raises(ConfigurationError, match="its own"):
        metrics.instrument(app, registry=registry)
    assert len(app.observers) == 1
