"""A multi-tenant sync: a paginated CRM with limits, 429s and outages; ordered webhooks; customers' own schedules.

    export QUEUETY_DSN=embedded CRM_URL=https://crm.example
    uvicorn crm_sync:api
    curl -X PUT localhost:8000/shops/7/sync -H 'content-type: application/json' \\
        -d '{"cron": "0 6 * * *", "timezone": "Asia/Tokyo", "webhook": "https://shop.example/hook"}'
    curl -X POST localhost:8000/shops/7/sync/now

The CRM answers `GET /shops/7/contacts?page=1` with `{"contacts": [...], "has_more": true}`.
A real service would also check who is calling, and that a webhook leads to a public address.
"""

import os
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

import httpx
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, HttpUrl

from queuety_async import Job, Middleware, Queuety
from queuety_async.middleware import CircuitBreaker, HonoursRetryAfter, RateLimited
from queuety_async.schedules import ScheduleNotFound

app = Queuety()
api = FastAPI(lifespan=app.lifespan())


@app.worker_lifespan
async def http_client(app: Queuety) -> AsyncIterator[None]:
    async with httpx.AsyncClient() as app.state.http:
        yield


class SyncPage(Job, tenant="{shop_id}", retry_for=timedelta(hours=6)):
    """Shops take turns at the CRM's global limit, however many pages one of them has."""

    shop_id: int
    webhook: str
    page: int = 1

    def middleware(self) -> list[Middleware]:
        return [
            CircuitBreaker("crm"),
            HonoursRetryAfter("crm"),
            RateLimited(5, 1, key=f"crm:{self.shop_id}"),
            RateLimited(20, 1, key="crm"),
        ]

    async def handle(self) -> None:
        url = f"{os.environ['CRM_URL']}/shops/{self.shop_id}/contacts"
        response = await app.state.http.get(url, params={"page": self.page})
        found = response.raise_for_status().json()
        events = [DeliverWebhook(self.shop_id, self.webhook, contact) for contact in found["contacts"]]
        await app.dispatch_many(events)
        if found["has_more"]:
            await SyncPage(self.shop_id, self.webhook, self.page + 1).dispatch(unique=True)


class DeliverWebhook(Job, tenant="{shop_id}", in_order="webhook:{shop_id}", retry_for=timedelta(days=3)):
    """An endpoint that is down holds up only its own events, which then arrive in order."""

    shop_id: int
    url: str
    contact: dict[str, Any]

    async def handle(self) -> None:
        (await app.state.http.post(self.url, json=self.contact)).raise_for_status()


class SyncSettings(BaseModel):
    cron: str
    timezone: str
    webhook: HttpUrl


@api.put("/shops/{shop_id}/sync", status_code=204)
async def set_schedule(shop_id: int, settings: SyncSettings) -> None:
    job = SyncPage(shop_id, str(settings.webhook))
    try:
        await app.schedules.put(f"sync:{shop_id}", job, cron=settings.cron, timezone=settings.timezone, unique=True)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


@api.delete("/shops/{shop_id}/sync", status_code=204)
async def stop_syncing(shop_id: int) -> None:
    await app.schedules.delete(f"sync:{shop_id}")


@api.post("/shops/{shop_id}/sync/now", status_code=202)
async def sync_now(shop_id: int) -> dict[str, int]:
    try:
        return {"job": (await app.schedules.run_now(f"sync:{shop_id}")).id}
    except ScheduleNotFound:
        raise HTTPException(404, "this shop has no schedule") from None
