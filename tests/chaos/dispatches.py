"""The calls that store jobs. Each stores all of its jobs or none."""

import asyncio
from dataclasses import dataclass, field

from queuety_async import Batch, Chain, DatabaseError, DispatchError

from .jobs import Work


@dataclass
class Dispatch:
    """`fate` is acknowledged, refused or unknown."""

    jobs: list[Work]
    options: dict
    fate: str = "unknown"
    callbacks: dict[str, Work] = field(default_factory=dict)
    flow_id: int | None = None
    began: float = 0
    ended: float = 0

    @property
    def may_cancel(self):
        return False

    async def send(self, app):
        if len(self.jobs) == 1:
            await app.dispatch(self.jobs[0], **self.options)
        else:
            await app.dispatch_many(self.jobs, **self.options)


@dataclass
class TransactionDispatch(Dispatch):
    """It is made in a caller's transaction, which stays open for a moment and may then be rolled back."""

    open_for: float = 0
    commits: bool = True

    async def send(self, app):
        async def transaction(connection):
            await connection.execute("BEGIN")
            await app.dispatch_many(self.jobs, **self.options, connection=connection)
            await asyncio.sleep(self.open_for)
            await connection.execute("COMMIT" if self.commits else "ROLLBACK")

        try:
            await app.db.run(transaction)
        except DatabaseError as error:
            raise DispatchError(str(error), may_have_committed=error.may_have_committed) from error
        if not self.commits:
            raise DispatchError("it was rolled back")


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
