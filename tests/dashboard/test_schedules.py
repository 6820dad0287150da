"""Schedules: what they dispatch and when, whether they are well, and their buttons."""

from playwright.async_api import expect

from queuety_async import Queuety
from tests.support import eventually, has_counts, reaches, sql

from .jobs import MARKUP, Mail
from .reading import answer_dialogs, button, press, words

YEARLY = {"cron": "0 3 1 1 *", "timezone": "Europe/Helsinki"}


async def test_a_schedule_shows_its_payload_and_local_time_and_is_paused_resumed_and_run(app, page, site):
    await app.schedules.put(MARKUP, Mail("Happy new year"), **YEARLY)
    async with app.worker():
        await page.goto(f"{site}/schedules")
        await expect(page.locator(".payload")).to_contain_text('"text": "Happy new year"')
        await expect(page.locator("[data-label='Next run']")).to_contain_text("-01-01 03:00:00 EET")
        await button(page, "Pause").click()
        await expect(page.locator("#notice")).to_have_text(f"The schedule “{MARKUP}” was paused.")
        await expect(page.locator("tbody .badge")).to_have_text("paused")
        assert (await app.schedules.get(MARKUP)).paused
        await button(page, "Resume").click()
        await expect(page.locator("tbody .badge.good")).to_have_text("active")
        answer_dialogs(page)
        await button(page, "Run now").dblclick()
        await expect(page.locator("[data-label='Last run']")).to_contain_text("#1 completed")
        await has_counts(app, completed=1)
    await expect(page.locator("tbody .badge.warn")).to_have_text("no worker")


async def test_a_hanging_unique_job_and_a_buried_one_are_problems(app, page, site, journal):
    await app.schedules.put("hangs", Mail(held=True), every=0.2, unique=True)
    await app.schedules.put("fails", Mail("it", fails=True), **YEARLY)
    await app.schedules.put("works", Mail(), **YEARLY)
    async with app.worker(shutdown_grace=0):
        await reaches(await app.schedules.run_now("fails"), "buried")
        await page.goto(f"{site}/schedules")
        await page.get_by_role("link", name="With a problem 2").click()
        await expect(page.locator("tbody .badge.bad")).to_have_text(["held up", "buried"])
        await expect(page.locator("td.problem")).to_contain_text(["is still processing", "cannot send it"])
        hangs = page.locator("tbody tr").first
        await expect(hangs.locator("[data-label='Last run'] time")).to_contain_text(" s ago")
        answer_dialogs(page)
        await button(hangs, "Run now").click()
        await expect(page.locator("#notice")).to_contain_text("Nothing was done")


async def test_a_changed_rule_keeps_the_last_run(app, page, site):
    for cron in "0 3 1 1 *", "0 4 1 1 *":
        await sql(app, "UPDATE queuety.schedule_rules SET seen_at = now() - interval '1 min'")
        version = Queuety(app.dsn, schema=app.schema)
        version.schedule(Mail(), cron=cron, name="report")
        async with version.worker():
            if cron.startswith("0 3"):
                await reaches(await app.schedules.run_now("report"), "completed")
    await page.goto(f"{site}/schedules")
    await expect(page.locator("[data-label='Rule'] code")).to_have_text(["0 4 1 1 *"])
    await expect(page.locator("[data-label='Last run']")).to_contain_text("#1 completed")


async def test_a_schedule_that_no_worker_declares_any_more_has_stopped(app, admin, web):
    version = Queuety(app.dsn, schema=app.schema)
    version.schedule(Mail(), **YEARLY)
    async with version.worker():
        await eventually(admin.schedules)
    await sql(app, "UPDATE queuety.schedule_rules SET seen_at = now() - interval '1 min'")
    assert "stopped no running worker declares it" in words(await web.get("/schedules"))


async def test_an_action_keeps_the_search(app, web):
    for name in "nightly", "weekly":
        await app.schedules.put(name, Mail("x" * 200), **YEARLY)
    text = await press(web, "/schedules?search=WEEK", "Pause")
    assert "“weekly” was paused" in text and "nightly" not in text
