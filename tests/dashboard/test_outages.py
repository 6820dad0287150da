"""The database, or the dashboard's server, is down or hangs."""

import re

import pytest
from playwright.async_api import expect

from queuety_async import Queuety
from tests.rig import Server

from .jobs import Mail
from .reading import PAGES, button, words
from .sites import mounted, standalone


@pytest.fixture
async def app(proxy):
    """Here the app reaches its database through a proxy that can stall."""
    async with Queuety(proxy.dsn) as app:
        yield app


async def test_pages_report_a_database_that_is_down_and_then_recover():
    with Server() as server:
        async with Queuety(server.dsn.replace("postgres@", "postgres:hunter2@")) as app, mounted(app) as web:
            server.stop()
            for response in [*[await web.get(path) for path in PAGES], await web.post("/jobs/1/retry")]:
                assert "PostgreSQL at 127.0.0.1" in words(response, 503)
                assert "hunter2" not in response.text
            server.start()
            assert "No queues yet" in words(await web.get("/"))


async def test_an_app_that_is_not_open_is_explained():
    async with mounted(Queuety()) as web:
        assert "app is not open" in words(await web.get("/"), 503)


async def test_a_hang_is_reported_under_a_resting_pointer_and_a_page_opened_in_it_recovers(app, proxy, page, site):
    await Mail().dispatch()
    await page.goto(f"{site}/jobs")
    await page.locator("tbody tr").hover()
    proxy.stall()
    await expect(page.locator("#outage")).to_contain_text("overdue", timeout=25_000)
    await expect(page.locator("#pulse")).to_have_text("Out of date")
    await expect(page.locator("tbody .badge")).to_have_text("pending")

    assert (await page.reload()).status == 503
    await expect(page.locator("#problem")).to_contain_text(re.compile("did not answer|no answer"))
    proxy.resume()
    await expect(page.get_by_role("searchbox")).to_be_visible()
    await expect(button(page, "Cancel")).to_be_enabled()
    await expect(page.locator("nav.pages [aria-current]")).to_have_text("Jobs")
    await expect(page).to_have_title("Jobs · Queuety")
    await expect(page.locator("#pulse")).to_have_text("Live")


async def test_a_page_outlives_its_server_and_says_so(app, page):
    await Mail().dispatch()
    async with standalone(app) as url:
        await page.goto(url)
    await expect(page.locator("#outage")).to_contain_text("server did not answer")
    await button(page, "Pause").click()
    await expect(page.locator("#notice")).to_contain_text("Check whether the action was done")
