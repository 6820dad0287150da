"""An open page keeps itself up to date."""

from playwright.async_api import expect

from tests.support import reaches

from .jobs import Mail, buried
from .reading import button


async def test_a_buried_job_is_found_retried_and_seen_to_complete(app, page, site):
    ref = await buried(app)
    complaints, fetched = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: fetched.append(request.url))
    await page.goto(f"{site}/")
    await page.get_by_role("link", name="Buried 1").click()
    await page.get_by_role("link", name=f"mail #{ref.id}").click()
    await expect(page.locator("pre.traceback")).to_contain_text("ConnectionError: cannot send")
    await button(page, "Retry").click()
    await expect(page.locator("#status")).to_have_text("pending")

    # The pointer is left where Retry was, and the page is not reloaded.
    app.state.mended = True
    await app.worker().drain()
    await expect(page.locator("#status")).to_have_text("completed")

    await page.get_by_role("button", name="light and dark").click()
    await page.reload()
    await expect(page.locator("html")).to_have_css("color-scheme", "dark")
    assert complaints == []
    assert all(each.startswith(site) for each in fetched)


async def test_a_list_under_the_pointer_is_updated_in_place(app, page, site):
    first, second = await app.dispatch_many([Mail(), Mail()])
    await page.goto(f"{site}/jobs")
    await page.locator(f"#job-{first.id}").hover()
    third = await Mail().dispatch()
    await app.worker().drain()
    await expect(page.locator("tbody .badge")).to_have_text(["completed"] * 3)
    await expect(page.locator("tbody .id")).to_have_text([f"#{ref.id}" for ref in (second, first, third)])


async def test_a_row_that_leaves_the_list_under_the_pointer_keeps_its_place(app, page, site):
    first, second = await app.dispatch_many([Mail(), Mail()])
    await page.goto(f"{site}/jobs?status=pending")
    await page.locator(f"#job-{first.id}").hover()
    await second.cancel()
    await expect(page.locator("tr.gone .id")).to_have_text(f"#{second.id}")
    await page.mouse.move(0, 0)
    await expect(page.locator("tbody .id")).to_have_text([f"#{first.id}"])


async def test_a_tap_on_a_row_holds_nothing(app, page, site):
    first = await Mail().dispatch()
    await page.goto(f"{site}/jobs")
    await page.locator("tbody .badge").tap()
    second = await Mail().dispatch()
    await expect(page.locator("tbody .id")).to_have_text([f"#{second.id}", f"#{first.id}"])


async def test_updates_keep_what_is_selected_and_typed(app, page, site):
    await Mail("needle").dispatch()
    await page.goto(f"{site}/jobs")
    await page.get_by_role("searchbox").fill("half a na")
    await page.locator("small.mono").select_text()
    await app.worker().drain()
    await expect(page.locator("tbody .badge")).to_have_text("completed")
    assert "needle" in await page.evaluate("getSelection().toString()")
    await expect(page.get_by_role("searchbox")).to_have_value("half a na")


async def test_a_queue_stops_being_active_when_its_only_worker_is_killed(app, page, site, workers):
    worker = await workers.start(module="tests.dashboard.jobs")
    await reaches(await Mail(held=True).dispatch(), "processing")
    await page.goto(f"{site}/")
    await expect(page.locator("tbody .badge.good")).to_have_text("active")
    await page.locator("tbody tr").hover()
    worker.kill()
    await expect(page.locator("tbody .badge.bad")).to_have_text("no worker")
