"""The pages about one limit, blocked keys, steps and schedules: for a viewer, on a phone, and with hostile text."""

import re

import pytest
from playwright.async_api import expect

from queuety_async import Job, steps
from tests.support import has_counts

from .jobs import MARKUP, Mail
from .reading import links
from .sites import behind_proxy, host_app, mounted
from .test_layout import CUT_OFF, LONG

TEXT = MARKUP + LONG


class Parent(Job, name=f"parent.{LONG}"):
    async def handle(self):
        await steps.call(f"child {TEXT}", Mail(TEXT))
        await steps.wait_for(TEXT, timeout=3600)


@pytest.fixture
async def paths(app, admin):
    """Every button that these pages have is on one of them."""
    await app.schedules.put(TEXT, Mail(TEXT), cron="0 3 1 1 *", timezone="America/Argentina/Buenos_Aires")
    parent = await Parent().dispatch()
    _, behind = await app.dispatch_many([Mail(TEXT, fails=True), Mail()], in_order=TEXT)
    await Mail(TEXT, fails=True, under="throttle").dispatch()
    await app.worker().drain()
    waiter = await Mail(TEXT, under="throttle").dispatch(tenant=TEXT)
    async with app.worker():
        await has_counts(app, completed=1, buried=2, waiting=3)
        await admin.override_limit(TEXT, 1)
        async with mounted(app) as web:
            limit = (
                "/limit?" + next(link for link in links(await web.get("/limits")) if "/limit?" in link).split("?")[1]
            )
        jobs = [f"/jobs/{ref.id}" for ref in (parent, behind, waiter)]
        yield [limit, "/limits", "/blocked", "/schedules", "/?span=604800", f"/jobs/{parent.id}/children", *jobs]


async def test_an_operator_has_every_button_and_a_viewer_none(app, web, page, tls, paths):
    responses = [await web.get(path) for path in paths]
    labels = set(re.findall(r"<button class[^>]*>([^<#]*)", "".join(each.text for each in responses)))
    assert labels >= {"Override", "Remove override", "Reset", "Retry ", "Let the rest pass", "Run now", "Send signal"}
    async with behind_proxy(host_app(app, lambda request: request.method == "GET"), tls) as site:
        for path in paths:
            assert (await page.goto(site + path)).ok
            await expect(page.locator("form[method=post], input[required], footer.forms")).to_have_count(0)


async def test_an_authorize_that_reads_the_form_leaves_it_for_the_action(app, admin):
    async def authorize(request):
        return await request.body() != b"max=1000"

    async with mounted(app, authorize) as web:
        answers = [await web.post("/limits/override?key=k&window=60", data={"max": n}) for n in (5, 1000)]
    assert [answer.status_code for answer in answers] == [200, 403]
    assert (await admin.limit("k")).limit.override == 5


async def test_markup_is_text_and_every_link_works(web, paths):
    responses = [await web.get(path) for path in paths]
    for response in responses:
        assert "<img src=x" not in response.text
    for link in {link for response in responses for link in links(response)}:
        assert (await web.get(link)).status_code == 200, link


async def test_nothing_is_off_screen_or_cut_off(app, page, tls, paths):
    async with behind_proxy(host_app(app), tls) as site:
        for path in paths:
            await page.goto(site + path)
            for width in 390, 800, 1100, 1400:
                await page.set_viewport_size({"width": width, "height": 800})
                assert await page.evaluate(CUT_OFF) == [], (path, width)
                assert await page.evaluate("document.documentElement.scrollWidth") <= width, (path, width)
