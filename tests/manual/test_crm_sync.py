"""The multi-tenant sync example, against a CRM and webhook endpoints that misbehave."""

from collections import defaultdict

import httpx
from aiohttp import web
from aiohttp.test_utils import TestServer

from examples import crm_sync
from tests.support import has_counts

PAGES = {1: 6, 2: 1}


async def test_every_contact_arrives_in_order_despite_429s_and_outages(dsn, schema, monkeypatch):
    delivered, calls = defaultdict(list), []
    crm_faults = {(1, 2): 429, (2, 1): 500}
    webhook_faults = {(1, 1): 503}

    async def contacts(request):
        shop, page = int(request.match_info["shop"]), int(request.query["page"])
        calls.append((shop, page))
        if status := crm_faults.pop((shop, page), None):
            return web.Response(status=status, headers={"Retry-After": "1"})
        found = [{"id": 3 * (page - 1) + n} for n in range(3)]
        return web.json_response({"contacts": found, "has_more": page < PAGES[shop]})

    async def webhook(request):
        shop, contact = int(request.match_info["shop"]), (await request.json())["id"]
        if not (status := webhook_faults.pop((shop, contact), None)):
            delivered[shop].append(contact)
        return web.Response(status=status or 204)

    outside = web.Application()
    outside.add_routes([web.get("/shops/{shop}/contacts", contacts), web.post("/hooks/{shop}", webhook)])
    app, api = crm_sync.app, crm_sync.api
    monkeypatch.setattr(app, "dsn", dsn)
    monkeypatch.setattr(app, "schema", schema)
    customer = httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://api")
    async with TestServer(outside) as server, api.router.lifespan_context(api), customer:
        monkeypatch.setenv("CRM_URL", str(server.make_url("")).rstrip("/"))
        for shop in PAGES:
            settings = {
                "cron": "0 6 29 2 *",
                "timezone": "Asia/Tokyo",
                "webhook": str(server.make_url(f"/hooks/{shop}")),
            }
            assert (await customer.put(f"/shops/{shop}/sync", json=settings | {"cron": "often"})).status_code == 422
            assert (await customer.put(f"/shops/{shop}/sync", json=settings)).status_code == 204
            assert (await customer.post(f"/shops/{shop}/sync/now")).status_code == 202
        await has_counts(app, 60, completed=4 * sum(PAGES.values()))
        await customer.delete("/shops/2/sync")
        assert (await customer.post("/shops/2/sync/now")).status_code == 404
    assert delivered == {shop: list(range(3 * pages)) for shop, pages in PAGES.items()}
    assert len(calls) == sum(PAGES.values()) + 2
