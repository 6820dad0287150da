"""A job's span continues the trace that dispatched it."""

import asyncio
import os

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from queuety_async import Job, Queuety, Skip, current_job, tracing
from tests.support import note, sql


class Traced(Job, name="traced", queue="mail", max_attempts=2, backoff=0):
    does: str = ""

    async def handle(self):
        match self.does:
            case "fail":
                raise ValueError("bad \ud800 address")
            case "skip":
                raise Skip("nothing to send")
            case "hang":
                await asyncio.Event().wait()
            case "dispatch":
                await Traced().dispatch()
        return [str(trace.get_current_span().get_span_context().span_id), baggage.get_baggage("tenant")]


class Untouched(Job):
    async def handle(self):
        return current_job().trace


class ToJournal(SpanExporter):
    def export(self, spans):
        for span in spans:
            note("span", trace=span.context.trace_id, parent=span.parent.span_id)


def provider_for(exporter):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


if os.environ.get("TEST_TRACED_WORKER"):
    traced_app = Queuety()
    tracing.instrument(traced_app, tracer_provider=provider_for(ToJournal()))

request = TracerProvider().get_tracer("web").start_as_current_span


@pytest.fixture
def spans(app):
    exporter = InMemorySpanExporter()
    for _ in range(2):
        tracing.instrument(app, tracer_provider=provider_for(exporter))
    return exporter.get_finished_spans


async def test_a_run_is_a_child_of_the_dispatching_span_and_is_current_in_the_handler(app, spans):
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with request("POST /signup") as parent:
        ref = await Traced().dispatch()
    context.detach(token)
    await app.worker().drain()

    (span,) = spans()
    assert (span.name, span.kind) == ("process mail", trace.SpanKind.CONSUMER)
    assert [link.context.span_id for link in span.links] == [parent.context.span_id]
    assert span.attributes["queuety.job"] == "traced"
    assert (span.context.trace_id, span.parent.span_id) == (parent.context.trace_id, parent.context.span_id)
    assert span.attributes["messaging.destination.name"] == "mail"
    assert span.attributes["messaging.message.id"] == str(ref.id)
    assert span.attributes["queuety.outcome"] == "completed"
    assert await ref.result() == [str(span.context.span_id), "acme"]


async def test_the_trace_reaches_a_worker_in_another_process(app, spans, workers, journal):
    with request("POST /signup") as parent:
        await app.dispatch_many([Traced(), Traced()])
    workers.spawn(env={"TEST_TRACED_WORKER": "1"})
    await journal.wait("span", 2, trace=parent.context.trace_id, parent=parent.context.span_id)
    assert len(journal("span")) == 2


async def test_a_job_that_a_job_dispatches_stays_in_the_trace(app, spans):
    await Traced("dispatch").dispatch()
    await app.worker().drain()
    first, second = sorted(spans(), key=lambda span: span.start_time)
    assert second.parent.span_id == first.context.span_id


async def test_each_failed_attempt_is_an_error_span_with_its_exception(app, spans):
    await Traced("fail").dispatch()
    await app.worker().drain()
    assert [(s.attributes["queuety.attempt"], s.attributes["queuety.outcome"]) for s in spans()] == [
        (1, "failed"),
        (2, "buried"),
    ]
    for span in spans():
        assert span.status.status_code == trace.StatusCode.ERROR
        assert span.events[0].attributes["exception.message"] == "bad \\ud800 address"
        assert "in handle" in span.events[0].attributes["exception.stacktrace"]


async def test_a_timeout_is_named_and_a_skip_is_no_error(app, spans):
    await app.dispatch_many([Traced("hang"), Traced("skip")], max_attempts=1)
    await app.worker(job_timeout=0.5).drain()
    found = {span.attributes["queuety.outcome"]: span for span in spans()}
    assert found["buried"].attributes["error.type"] == "JobTimeout"
    assert found["skipped"].status.is_ok
    assert found["skipped"].attributes["queuety.reason"] == "nothing to send"


async def test_a_payload_that_no_longer_fits_still_has_a_span(app, spans):
    await Traced().dispatch(max_attempts=1)
    await sql(app, """UPDATE queuety.live SET payload = '{"does": 1}'""")
    await app.worker().drain()
    assert [span.attributes["error.type"] for span in spans()] == ["PayloadError"]


@pytest.mark.parametrize("stored", [None, "not json", "[1]", '{"traceparent": "junk"}'])
async def test_a_job_with_no_usable_trace_starts_its_own(app, spans, stored):
    await Traced().dispatch()
    await sql(app, "UPDATE queuety.live SET trace = $1", stored)
    with request("start-up"):
        await app.worker().drain()
    assert [(span.parent, span.attributes["queuety.outcome"]) for span in spans()] == [(None, "completed")]


async def test_nothing_is_stored_when_tracing_is_off(app):
    with request("POST /signup"):
        ref = await Untouched().dispatch()
    await app.worker().drain()
    assert await ref.result() is None
