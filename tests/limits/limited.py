"""A job whose layers and work are up to each test. The fixture `state` holds them, and the record of its starts."""

import time

from queuety_async import Job, current_job
from tests.support import eventually, has_counts, sql


class Limited(Job, max_attempts=1):
    """Its layers are whatever the test has put in `app.state`, so that a test can deploy new ones."""

    tag: int | str = 0

    def middleware(self):
        return current_job().app.state.layers(self)

    async def handle(self):
        state = current_job().app.state
        state.starts.append(self.tag)
        state.times.append(time.monotonic())
        await state.work(self)


async def claims(app):
    ((total,),) = await sql(app, "SELECT sum(claims) FROM queuety.jobs")
    return total


async def all_claimed(app):
    await eventually(lambda: sql(app, "SELECT WHERE NOT EXISTS (SELECT FROM queuety.live WHERE claims = 0)"), 60)


async def hold(state, tag="held", **options):
    """Start a job that keeps its slots until `state.release` is set."""
    await Limited(tag).dispatch(**options)
    await eventually(lambda: tag in state.starts)


async def park_behind_one(app, state, jobs_by_tenant):
    """Queue jobs behind one that holds their gates, and then let that one go."""
    await hold(state)
    for tenant, jobs in jobs_by_tenant.items():
        await app.dispatch_many(jobs, tenant=tenant)
    await has_counts(app, processing=1, waiting=sum(map(len, jobs_by_tenant.values())))
    state.starts.clear()
    state.release.set()
