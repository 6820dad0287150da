"""The calls that store jobs. Each stores all of its jobs or none."""

from dataclasses import dataclass, field

from queuety_async import Batch, Chain

from .jobs import Work


@dataclass
class Dispatch:
    """`fate` is acknowledged, refused or unknown."""

    jobs: list[Work]
    options: dict
    fate: str = "unknown"
    callbacks: dict[str, Work] = field(default_factory=dict)
    flow_id: int | None = None

    @property
    def may_cancel(self):
        return False

    async def send(self, app):
        if len(self.jobs) == 1:
            await app.dispatch(self.jobs[0], **self.options)
        else:
            await app.dispatch_many(self.jobs, **self.options)


class ChainDispatch(Dispatch):
    async def send(self, app):
        self.flow_id = (await app.dispatch_flow(Chain(self.jobs), **self.options)).id


@dataclass
class BatchDispatch(Dispatch):
    allow_failures: bool = False

    @property
    def casualties(self):
        return [job for job in self.jobs if job.ending == "buried"]

    @property
    def may_cancel(self):
        return bool(self.casualties) and not self.allow_failures

    async def send(self, app):
        batch = Batch(self.jobs, **self.callbacks, allow_failures=self.allow_failures)
        self.flow_id = (await app.dispatch_flow(batch, **self.options)).id
