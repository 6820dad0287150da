"""A job's steps, its children, and the signal that it waits for."""

import re

from playwright.async_api import expect

from queuety_async import Job, steps
from tests.support import has_counts, reaches

from .jobs import MARKUP, Mail
from .reading import button, links, refreshed, words


async def fetch() -> str:
    return "the text"


class Publish(Job, name="publish", max_attempts=1):
    children: int = 7
    failing: int = 0

    async def handle(self):
        await steps.run("fetch", fetch)
        await steps.gather(MARKUP, [Mail(fails=n < self.failing) for n in range(self.children)])
        return await steps.wait_for("approved", timeout=3600)


class Looping(Job):
    async def handle(self):
        for n in range(230):
            await steps.run(f"page {n}", fetch)


async def waits_for_approval(app):
    ref = await Publish().dispatch()
    async for info in ref.watch():
        if info.status == "waiting" and len(info.steps) == 3:
            return ref


async def test_the_timeline_leads_to_the_children_and_back_and_sends_the_signal(app, page, site):
    async with app.worker():
        ref = await waits_for_approval(app)
        await page.goto(f"{site}/jobs/{ref.id}")
        await expect(page.locator(".timeline .name")).to_have_text(["fetch", MARKUP, "approved"])
        await expect(page.locator("#step-fetch")).to_contain_text('"the text"')
        await expect(page.locator("#step-approved")).to_contain_text("times out in")
        await page.get_by_role("link", name="7 completed").click()
        await expect(page.locator("tbody tr")).to_have_count(7)
        await page.locator("tbody a.name").last.click()
        await page.locator("#parent a").click()

        value = page.get_by_label("The value of approved")
        await value.fill("yes")
        await button(page, "Send signal").click()
        await expect(page.locator("#notice")).to_contain_text("must be JSON")
        await value.fill('{"by": "Åsa & co"}')
        await refreshed(page)
        await button(page, "Send signal").click()
        await expect(page.locator("#notice")).to_have_text(f"Sent the signal “approved” to job #{ref.id}.")
        assert await ref.result(30) == {"by": "Åsa & co"}
    await expect(page.locator("#step-approved.good")).to_contain_text("Åsa & co")


async def test_a_signal_is_offered_once_and_only_to_a_job_that_can_take_it(app, web):
    async with app.worker():
        sent, cancelled = await waits_for_approval(app), await waits_for_approval(app)
    await sent.signal("approved", 1)
    await cancelled.cancel()
    for ref, notice in (sent, "someone had already sent"), (cancelled, "had already finished"):
        assert "Send signal" not in words(await web.get(f"/jobs/{ref.id}"))
        assert notice in words(await web.post(f"/jobs/{ref.id}/signal?name=approved", data={"value": "2"}))
    assert "left waiting" in words(await web.get(f"/jobs/{cancelled.id}"))


async def test_children_are_listed_by_status_and_in_pages(app, web):
    ref = await Publish(children=60, failing=2).dispatch()
    await app.worker().drain()
    await has_counts(app, completed=58, buried=3)
    job_page = await web.get(f"/jobs/{ref.id}")
    assert "2 buried 58 completed" in words(job_page)
    buried, _, first = [await web.get(link) for link in links(job_page) if "/children" in link]
    second = await web.get(next(link for link in links(first) if "after=" in link))
    children = [str(id) for id in (await ref.info()).steps[1].children]
    assert re.findall(r"mail #(\d+)", words(buried)) == children[:2]
    assert re.findall(r"mail #(\d+)", words(first) + words(second)) == children


async def test_a_long_timeline_shows_its_end_and_says_so(app, web):
    async with app.worker():
        await reaches(ref := await Looping().dispatch(), "completed")
    text = words(await web.get(f"/jobs/{ref.id}"))
    assert "The latest 200 of 230 steps" in text
    assert "page 229 " in text and "page 29 " not in text
