"""Jobs that every release can run, and a program that leaves some in every state."""

import asyncio
import os
from contextlib import suppress

from queuety_async import Batch, Chain, Job, Queuety, Skip
from queuety_async.admin import Admin
from queuety_async.middleware import RateLimited, ThrottlesExceptions, WithoutOverlapping
from tests.support import eventually, held_until, note, reaches


class Echo(Job):
    text: str
    is_held: bool = False

    async def handle(self):
        note("start", text=self.text)
        if self.is_held:
            await held_until()
        return self.text


class Fail(Job, max_attempts=1):
    async def handle(self):
        raise ValueError("no such invoice")


class FailOnce(Job, backoff=3600):
    async def handle(self):
        if not os.path.exists(f"{os.environ['TEST_JOURNAL']}.go"):
            raise ValueError("not yet")


class Pass(Job):
    async def handle(self):
        raise Skip("not wanted")


class Stubborn(Job):
    async def handle(self):
        note("start", text="stubborn")
        with suppress(asyncio.CancelledError):
            await held_until()
        await held_until()


class Limited(Echo):
    def middleware(self):
        return [RateLimited(3, 3600, key="api")]


class Locked(Echo):
    def middleware(self):
        return [WithoutOverlapping("account", release_after=3600, wait=True)]


class Throttled(Job, max_attempts=1):
    fails: bool

    def middleware(self):
        return [ThrottlesExceptions(2, 60, key="supplier")]

    async def handle(self):
        if self.fails:
            raise ConnectionError("the supplier is down")


class Busy(Job):
    number: int

    def middleware(self):
        return [WithoutOverlapping("busy", release_after=3600, wait=True)] * (self.number % 4 == 0)

    async def handle(self):
        has_lock = self.number % 4 == 0
        note("start", number=self.number, has_lock=has_lock)
        await asyncio.sleep(0.01)
        note("end", number=self.number, has_lock=has_lock)


def scheduled_app(dsn, schema):
    app = Queuety(dsn, schema=schema)
    app.schedule(Echo("tick"), every=10**8, name="rarely")
    return app


async def fill():
    """Store jobs in every state, note their ids, and die with some still running."""
    app, ids = scheduled_app(None, os.environ["SCHEMA"]), {}

    async def leave(label, job, status, **options):
        ref = await job.dispatch(**options)
        await reaches(ref, status)
        ids[label] = ref.id
        return ref

    async with app, app.worker():
        await leave("completed", Echo("caf\u00e9 100% :done"), "completed")
        await leave("buried", Fail(), "buried")
        await leave("skipped", Pass(), "skipped")
        await (await leave("cancelled", Echo("cancelled"), "pending", delay=60)).cancel()
        await leave("delayed", Echo("delayed"), "pending", delay=3600, priority=5)
        await leave("unique", Echo("unique"), "pending", delay=3600, unique=True)
        await leave("keyed", Echo("keyed"), "pending", delay=3600, unique="key")
        await leave("debounced", Echo("draft"), "pending", debounce=3600, unique="document")
        await Admin(app).pause("slow", force=True)
        await leave("paused", Echo("paused"), "pending", queue="slow")
        await leave("running", Echo("running", is_held=True), "processing")
        await (await leave("cancelling", Stubborn(), "processing", queue="other")).cancel()
        await leave("holder", Locked("holder", is_held=True), "processing")
        await leave("locked out", Locked("locked out"), "waiting")
        for _ in range(3):
            await leave("within the limit", Limited("within"), "completed")
        await leave("over the limit", Limited("over"), "waiting")
        for _ in range(2):
            await leave("tripped", Throttled(fails=True), "buried")
        await leave("throttled", Throttled(fails=False), "waiting")

        retrying = await FailOnce().dispatch()
        chain = await Chain([Echo("link 1"), Echo("link 2", is_held=True), Echo("link 3")]).dispatch()
        broken_chain = await Chain([Fail(), Echo("after the burial")]).dispatch()
        batch = await Batch([Echo("part 1"), Echo("part 2", is_held=True)], then=Echo("callback")).dispatch()
        for ref, status in [
            (chain.jobs[1], "processing"),
            (broken_chain.jobs[0], "buried"),
            (batch.jobs[0], "completed"),
            (batch.jobs[1], "processing"),
        ]:
            await reaches(ref, status)

        async def has_settled():
            return (await retrying.info()).errors and await Admin(app).schedules()

        await eventually(has_settled)
        ids |= {"retrying": retrying.id, "chain": chain.id, "batch": batch.id, "blocked": broken_chain.jobs[1].id}
        note("filled", ids=ids)
        os._exit(0)


async def keep_dispatching():
    """Dispatch until that fails, as a web process would that nobody restarted."""
    async with Queuety(schema=os.environ["SCHEMA"]) as app:
        for number in range(10**6):
            await app.dispatch(Busy(number))
            note("dispatched", number=number)
            await asyncio.sleep(0.02)
