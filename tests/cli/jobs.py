import logging
import os
from dataclasses import dataclass, field
from datetime import date

from queuety_async import Job, current_job
from queuety_async.middleware import RateLimited, ThrottlesExceptions, UniqueJob, WithoutOverlapping
from tests.support import held_until, note

LOCKS = {
    "unique": UniqueJob("solo"),
    "queued": UniqueJob("in turn", wait=True),
    "overlap": WithoutOverlapping("supplier", release_after=600, wait=True),
}


class Echo(Job, name="cli.Echo"):
    text: str = ""

    async def handle(self) -> str:
        logging.getLogger("shop").warning("echo %s", self.text, extra={"order": 7})
        return self.text


class Flaky(Job, name="cli.Flaky", queue="mail", max_attempts=2, backoff=0):
    """Fails until the test releases "fixed"."""

    text: str = "boom"

    async def handle(self) -> None:
        if not os.path.exists(f"{os.environ.get('TEST_JOURNAL')}.fixed"):
            raise ValueError(f"{self.text} on attempt {current_job().attempt}")


class Guarded(Flaky, name="cli.Guarded", max_attempts=5):
    key: str = "api"

    def middleware(self):
        return [ThrottlesExceptions(1, 60, key=self.key)]


class Limited(Echo, name="cli.Limited"):
    def middleware(self):
        return [RateLimited(2, 3600, key=self.text or "supplier")]


class Held(Job, name="cli.Held"):
    lock: str = ""

    async def handle(self) -> None:
        note("start", index=os.environ.get("QUEUETY_PROCESS_INDEX"))
        await held_until()

    def middleware(self):
        return [LOCKS[self.lock]] if self.lock else []


@dataclass
class Line:
    sku: str
    count: int = 1


class Order(Job, name="cli.Order"):
    number: int
    due: date | None = None
    lines: list[Line] = field(default_factory=list)

    async def handle(self) -> None:
        pass
