"""Jobs with any payload, and jobs that fail in chosen ways."""

import json
from typing import Any

from queuety_async import Job, current_job
from queuety_async.middleware import ConcurrencyLimited, RateLimited


class Note(Job, name="shop.SendNote"):
    data: Any = None

    async def handle(self):
        pass


class Charge(Job, name="billing.Charge", max_attempts=1, backoff=3600):
    fault: str = ""
    order_id: int = 0

    async def handle(self):
        if getattr(current_job().app.state, "mended", False):
            return
        if self.fault == "declined":
            raise ValueError(f"card of order {self.order_id} was declined")
        if self.fault == "expired":
            raise ValueError(f"card of order {self.order_id} has expired")
        if self.fault == "library":
            json.loads(f"order {self.order_id}")
        if self.fault == "grouped":
            raise ExceptionGroup("both", [KeyError(self.order_id), OSError()])
        if self.fault == "wrapped":
            try:
                {}[self.order_id]
            except KeyError as error:
                raise LookupError(f'see\n  File "/remote/{self.order_id}.py", line 1, in far') from error


class Refund(Charge, name="billing.Refund"):
    pass


class Call(Job, name="crm.Call"):
    key: str
    kind: str = "rate"

    def middleware(self):
        return [RateLimited(1, 3600, self.key) if self.kind == "rate" else ConcurrencyLimited(1, self.key)]

    async def handle(self):
        pass


async def found(admin, **conditions):
    """The ids of the matches, oldest first, having checked that the count agrees."""
    ids = [job.id for job in (await admin.jobs(limit=10_000, **conditions)).jobs]
    assert await admin.count(**conditions) == len(ids)
    return ids[::-1]
