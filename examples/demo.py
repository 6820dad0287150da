"""Syncs shops from a mock CRM that is rate-limited and unreliable. The figures that it prints are the CRM's own."""

import asyncio
import logging
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path

import httpx
from mock_crm import LARGE_PAGES, MockCrm

from queuety_async import Job, Middleware, Queuety, steps
from queuety_async.middleware import CircuitBreaker, HonoursRetryAfter, RateLimited

app = Queuety()


@app.worker_lifespan
async def http_client(app: Queuety) -> AsyncIterator[None]:
    async with httpx.AsyncClient(base_url=os.environ["CRM_URL"], trust_env=False) as app.state.http:
        yield


def crm_guards(shop: int) -> list[Middleware]:
    """The windows are a little longer than the CRM's, since it counts a request when that arrives."""
    return [
        CircuitBreaker(f"crm:{shop}", min_calls=5),
        HonoursRetryAfter(f"crm:{shop}"),
        RateLimited(10, 1.1, key=f"crm:{shop}"),
        RateLimited(20, 1.1, key="crm"),
    ]


async def fetch_page(shop: int, page: int) -> list[str]:
    response = await app.state.http.get(f"/shops/{shop}/contacts", params={"page": page})
    return list(response.raise_for_status().json())


class FetchPage(Job, tenant="{shop}"):
    shop: int
    page: int

    def middleware(self) -> list[Middleware]:
        return crm_guards(self.shop)

    async def handle(self) -> None:
        await fetch_page(self.shop, self.page)


class Notify(Job, in_order="webhook:{shop}", backoff=0.5):
    shop: int
    event: str

    async def handle(self) -> None:
        (await app.state.http.post(f"/shops/{self.shop}/webhook", json={"name": self.event})).raise_for_status()


class ImportShop(Job):
    shop: int
    pages: int

    async def handle(self) -> None:
        for page in range(1, self.pages + 1):
            await steps.run(f"page {page}", fetch_page, self.shop, page, middleware=crm_guards(self.shop))


async def show_turns(crm: MockCrm) -> None:
    print("1. Tenants take turns. The CRM allows 20 requests a second, and 10 for each shop.")
    print(f"   Three large shops queue {LARGE_PAGES} pages each, and then a small one queues 3.")
    pages = {101: LARGE_PAGES, 102: LARGE_PAGES, 103: LARGE_PAGES, 1: 3}
    began = time.monotonic()
    refs = await app.dispatch_many(FetchPage(shop, page + 1) for shop in pages for page in range(pages[shop]))
    await asyncio.gather(*(ref.result() for ref in refs))
    done_at = {request.shop: request.at for request in crm.requests}
    for shop in sorted(done_at, key=done_at.__getitem__):
        print(f"     shop {shop:3}: {pages[shop]:2} pages, done after {done_at[shop] - began:.1f} s")
    print(f"   Requests over the CRM's limits: {sum(request.status == 429 for request in crm.requests)}.")


async def show_refusals(crm: MockCrm) -> None:
    print("\n2. An API that refuses is left alone. For 2 s, one shop gets 429s and another's server is down.")
    troubles = {104: HTTPStatus.TOO_MANY_REQUESTS, 105: HTTPStatus.SERVICE_UNAVAILABLE}
    for shop, status in troubles.items():
        crm.refuse(shop, status, seconds=2)
    refs = await app.dispatch_many(FetchPage(shop, page + 1) for shop in troubles for page in range(10))
    await asyncio.gather(*(ref.result() for ref in refs))
    for shop, status in troubles.items():
        answers = Counter(request.status for request in crm.requests if request.shop == shop)
        print(f"     shop {shop}: {answers[status]} requests got {status}, and then all {answers[200]} pages came")
    print(f"   Attempts spent on that: {sum([len((await ref.info()).errors) for ref in refs])}.")


async def show_order(crm: MockCrm) -> None:
    print("\n3. Order holds through retries. Three events go to a webhook, and the first delivery fails.")
    refs = await app.dispatch_many(Notify(3, event) for event in ("created", "paid", "shipped"))
    await asyncio.gather(*(ref.result() for ref in refs))
    print(f"   The webhook got: {', '.join(crm.delivered[3])}.")


async def show_steps(crm: MockCrm) -> None:
    print("\n4. Steps resume. One job imports 20 pages, each as a step, and its worker is killed half way.")
    ref = await ImportShop(106, pages=20).dispatch()
    command = sys.executable, "-m", "queuety_async", "worker", "demo", "--log-level", "error"
    worker = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parent)
    try:
        while len((await ref.info()).steps) < 10 and worker.returncode is None:
            await asyncio.sleep(0.05)
    finally:
        worker.kill()
        await worker.wait()
    print(f"   Killed after page {len((await ref.info()).steps)}. Another worker takes the job over.")
    async with app.worker():
        await ref.result()
    fetched = [request.page for request in crm.requests if request.shop == 106 and request.status == 200]
    print(f"   All {len(set(fetched))} pages are in. Pages fetched twice: {len(fetched) - len(set(fetched))}.")


async def main(crm: MockCrm) -> None:
    async with app:
        async with app.worker():
            await show_turns(crm)
            await show_refusals(crm)
            await show_order(crm)
        await show_steps(crm)
    print("\ndocs/tutorial.md builds this step by step.")


if __name__ == "__main__":
    logging.getLogger("queuety_async").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, MockCrm() as crm:
        os.environ.pop("QUEUETY_DIRECT_DSN", None)
        os.environ.update(QUEUETY_DSN=f"embedded:{folder}", CRM_URL=crm.url)
        asyncio.run(main(crm))
