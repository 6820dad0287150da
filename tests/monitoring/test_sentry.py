"""What reaches Sentry."""

import asyncio
import logging

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from queuety_async import Job


class Fails(Job, max_attempts=2, backoff=0):
    tenant: str

    async def handle(self):
        sentry_sdk.set_tag(self.tenant, "yes")
        sentry_sdk.add_breadcrumb(message=self.tenant, category="shop")
        await asyncio.sleep(0.01)
        raise ValueError(f"{self.tenant} \x1b[2J")


class FailsInThread(Fails):
    def handle(self):
        sentry_sdk.set_tag(self.tenant, "yes")
        sentry_sdk.add_breadcrumb(message=self.tenant, category="shop")
        raise ValueError(f"{self.tenant} in a thread")


class InMemory(Transport):
    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        self.events += filter(None, [envelope.get_event()])


@pytest.mark.parametrize("logs_are_events", [False, True])
async def test_in_sentry_each_failure_is_one_event_with_its_own_scope(app, logs_are_events):
    transport = InMemory()
    integrations = [LoggingIntegration(event_level=logging.WARNING)] if logs_are_events else []
    sentry_sdk.init(transport=transport, integrations=integrations, default_integrations=False)
    try:
        await app.dispatch_many([Fails("a"), Fails("b"), FailsInThread("c")])
        await app.worker().drain()
    finally:
        sentry_sdk.get_global_scope().set_client(None)
    found = []
    for event in transport.events:
        tenant = event["exception"]["values"][-1]["value"][0]
        assert event["tags"].keys() == {tenant, "queuety.job", "queuety.queue"}
        assert [crumb["message"] for crumb in event["breadcrumbs"]["values"] if crumb["category"] == "shop"] == [tenant]
        found.append((tenant, event["contexts"]["job"]["attempt"], event["level"]))
    assert sorted(found) == [(tenant, *end) for tenant in "abc" for end in [(1, "warning"), (2, "error")]]
