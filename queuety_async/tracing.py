"""OpenTelemetry: each run of a job is a span in the trace that dispatched it."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from .app import Queuety
from .core.checks import printable
from .core.context import JobContext, current_job
from .core.job import Job, Next
from .worker.outcome import Outcome
from .worker.tracebacks import format_error, message_of

try:
    from opentelemetry import context, propagate, trace
except ImportError as error:
    raise ImportError('tracing needs the "opentelemetry" extra: pip install ".[opentelemetry]"') from error


def instrument(app: Queuety, *, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Store the current trace context with each job that `app` dispatches, and open a span for each run.

    Call it in the processes that dispatch and in those that work. `tracer_provider` defaults to the global
    one. A second call changes nothing.
    """
    if app.trace_hook is not _current_trace:
        spans = Tracing(trace.get_tracer("queuety_async", tracer_provider=tracer_provider))
        app.trace_hook = _current_trace
        app.middleware.insert(0, spans)
        app.observers.append(spans.end)


def _current_trace() -> str | None:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return msgspec.json.encode(carrier).decode() if carrier else None


def _context_of(run: JobContext) -> context.Context:
    """Never the worker's own context, or an untraced job would join whatever span the worker was started in."""
    carrier: dict[str, str] = {}
    if run.trace:
        with suppress(msgspec.DecodeError):  # Another program's trace_hook wrote it.
            carrier = msgspec.json.decode(run.trace, type=dict[str, str])
    return propagate.extract(carrier, context.Context())


class Tracing:
    """A span starts in the outermost middleware, and ends in an observer, since only that knows the outcome."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        self._open: WeakKeyDictionary[JobContext, trace.Span] = WeakKeyDictionary()

    async def handle(self, job: Job, next: Next) -> Any:
        run = current_job()
        parent = _context_of(run)
        span = self._open[run] = self._start(run, parent)
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            return await next(job)
        finally:
            context.detach(token)

    def end(self, run: JobContext, outcome: Outcome, seconds: float) -> None:
        # A run whose payload no longer fits its class reaches no middleware.
        span = self._open.pop(run, None) or self._start(run, _context_of(run), time.time_ns() - int(seconds * 1e9))
        span.set_attribute("queuety.outcome", outcome.kind)
        if reason := outcome.reason or outcome.gate:
            span.set_attribute("queuety.reason", str(reason))
        if outcome.error is not None and span.is_recording():
            kind = printable(type(outcome.error).__qualname__)
            span.set_attribute("error.type", kind)
            span.set_status(trace.StatusCode.ERROR, outcome.reason)
            # Not record_exception(), which would pass on lone surrogates, and raise if __str__ does.
            event = {
                "type": kind,
                "message": printable(message_of(outcome.error)),
                "stacktrace": format_error(outcome.error),
            }
            span.add_event("exception", {f"exception.{key}": text for key, text in event.items()})
        span.end()

    def _start(self, run: JobContext, parent: context.Context, start_time: int | None = None) -> trace.Span:
        attributes: dict[str, str | int | float] = {
            "messaging.system": "queuety",
            "messaging.operation.type": "process",
            "messaging.operation.name": "process",
            "messaging.destination.name": run.queue,
            "messaging.message.id": str(run.id),
            "queuety.job": run.name,
            "queuety.attempt": run.attempt,
            "queuety.waited": run.waited,
        }
        # The conventions ask for a link to where a message was made, and allow that to be the parent as well.
        creation = trace.get_current_span(parent).get_span_context()
        links = [trace.Link(creation)] if creation.is_valid else []
        return self._tracer.start_span(
            f"process {run.queue}", parent, trace.SpanKind.CONSUMER, attributes, links, start_time
        )
