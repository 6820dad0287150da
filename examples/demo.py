"""Imports products from a flaky, rate-limited supplier, with the five built-in guards at work."""

import asyncio
import logging
import tempfile
import time
from collections import Counter

from supplier import Supplier

from queuety_async import Job, Next, Queuety, Skip, Wait, current_job
from queuety_async.middleware import RateLimited, ThrottlesExceptions, Timeout, UniqueJob, WithoutOverlapping


class ImportCatalogue(Job):
    pages: int

    def middleware(self):
        return [UniqueJob()]

    async def handle(self) -> None:
        await asyncio.sleep(0.3)
        await current_job().app.dispatch_many(ImportPage(page) for page in range(self.pages))


class ImportPage(Job, max_attempts=5, backoff=0.2):
    page: int

    def middleware(self):
        return [
            ThrottlesExceptions(max_attempts=3, decay_minutes=2 / 60, key="supplier"),
            RateLimited(max=10, window=1, key="supplier"),
            Timeout(seconds=0.5),
        ]

    async def handle(self) -> None:
        state = current_job().app.state
        state.products.update(await state.supplier.get(self.page))


class RebuildIndex(Job):
    def middleware(self):
        return [WithoutOverlapping(key="search-index", release_after=60)]

    async def handle(self) -> None:
        await asyncio.sleep(0.3)


began, told = time.monotonic(), Counter[str]()


async def narrate(job: Job, next: Next) -> None:
    """An app-wide middleware, which tells of each kind of trouble the first time that it passes through."""
    try:
        await next(job)
    except Exception as error:
        verb = "waits" if isinstance(error, Wait) else "is skipped" if isinstance(error, Skip) else "fails"
        told[story := f"{verb}: {error}"] += 1
        if told[story] == 1:
            print(f"{time.monotonic() - began:4.1f} s  {job} {story}")
        raise


async def main(folder: str) -> None:
    app = Queuety(f"embedded:{folder}", middleware=[narrate])
    async with Supplier() as supplier, app, app.worker() as worker:
        app.state.supplier, app.state.products = supplier, set()
        print("Someone clicks Import three times.")
        await app.dispatch_many([ImportCatalogue(pages=50)] * 3)
        while (await app.stats())["default"]["completed"] < 51:
            await asyncio.sleep(0.2)
        print("Two changes each ask for the search index to be rebuilt.")
        await app.dispatch_many([RebuildIndex()] * 2)
        await worker.drain()

        print(f"\nImported {len(app.state.products):,} products in {len(supplier.requests)} requests.")
        print(f"The supplier answered 429 Too Many Requests {supplier.too_many} times.\n")
        for status, count in (await app.stats())["default"].items():
            print(f"{status:>10} {count:3}")


if __name__ == "__main__":
    logging.getLogger("queuety_async.jobs").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
