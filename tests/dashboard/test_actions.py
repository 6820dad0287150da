"""The buttons act once, on what was shown, and leave the reader where they were."""

import asyncio

import pytest
from playwright.async_api import expect

from queuety_async.admin import Admin
from tests.support import counts, eventually

from .jobs import MARKUP, Mail, buried
from .reading import answer_dialogs, button, links, press, refreshed, words
from .sites import PREFIX


async def test_a_queue_is_paused_and_resumed(app, web):
    await Mail().dispatch(queue=MARKUP)
    assert "was paused" in await press(web, "/", "Pause")
    assert [queue.paused for queue in await Admin(app).queues()] == [True]
    assert "was resumed" in await press(web, "/", "Resume")
    assert [queue.paused for queue in await Admin(app).queues()] == [False]


async def test_retry_all_keeps_to_the_filter_and_a_stale_button_says_so(app, web):
    kept, retried = await buried(app, queue="a"), await buried(app, queue="b")
    (question,) = (link for link in links(await web.get("/jobs?status=buried&queue=b"), "action") if "-all" in link)
    assert "Retry 1 buried job in the queue “b”?" in words(await web.post(question))
    assert await counts(app) == {"buried": 2}
    assert "Queued again: 1 buried job in the queue “b”." in await press(web, question, "Retry")
    assert [(await ref.info()).status for ref in (kept, retried)] == ["buried", "pending"]
    assert "Nothing was done" in words(await web.post(f"/jobs/{retried.id}/retry"))
    assert "Nothing was done" in words(await web.post(f"/jobs/{kept.id}/cancel"))


class Invoice(Mail, name="invoice"):
    pass


async def test_without_scripts_an_action_returns_to_its_page(app, web):
    ref = await buried(app, queue="a&b")
    (action, *_) = (link for link in links(await web.get("/jobs?queue=a%26b&before=99"), "action") if "/retry?" in link)
    response = await web.post(action)
    assert str(response.url).startswith(f"http://host{PREFIX}/jobs?queue=a%26b&before=99&")
    assert f"Job #{ref.id} was queued again" in words(response)


async def test_retry_all_names_its_count_and_filter_and_back_shows_the_true_filter(app, page, site):
    await app.dispatch_many([Mail(fails=True)] * 3 + [Invoice(fails=True)] * 2)
    await app.worker().drain()
    asked = answer_dialogs(page, accept=False)
    await page.goto(f"{site}/jobs?status=buried")
    await page.get_by_role("searchbox").fill("invoice")
    await button(page, "Find").click()
    await expect(page.locator("tbody tr")).to_have_count(2)
    await button(page, "Retry all").click()
    await eventually(lambda: asked)
    await page.go_back()
    await expect(page.locator("tbody tr")).to_have_count(5)
    await expect(page.get_by_role("searchbox")).to_have_value("")
    await button(page, "Retry all").click()
    await eventually(lambda: asked[1:])
    assert asked == [
        "Retry 2 buried jobs matching “invoice”?",
        "Retry 5 buried jobs?",
    ]
    await refreshed(page)
    assert await counts(app) == {"buried": 5}


async def test_a_new_queue_does_not_move_the_button_under_the_pointer(app, admin, page, site):
    await Mail().dispatch(queue="mail", delay=3600)
    await page.goto(f"{site}/")
    await button(page, "Pause").hover()
    await Mail().dispatch(queue="alerts")  # It sorts first, and brings a warning that no worker is running.
    await expect(page.locator("tbody tr")).to_have_count(2)
    await expect(page.locator("#no-worker")).to_be_attached()
    await page.mouse.down()
    await page.mouse.up()
    await expect(page.locator("#notice")).to_contain_text("“mail” was paused")
    assert {queue.name: queue.paused for queue in await admin.queues()} == {"alerts": False, "mail": True}
    await page.mouse.move(0, 0)
    await expect(page.locator("tbody .name")).to_have_text(["alerts", "mail"])


@pytest.mark.parametrize("latency", [0, 0.15])
async def test_a_double_click_acts_once(app, page, site, latency):
    refs = [await buried(app), await buried(app)]
    posts = []

    async def slowly(route):
        posts.append(route.request.url)
        await asyncio.sleep(latency)
        await route.continue_()

    await page.route("**/retry?*", slowly)
    await page.goto(f"{site}/jobs?status=buried")
    await button(page, "Retry").first.dblclick(delay=60)
    await expect(page.locator("#notice")).to_contain_text(f"#{refs[1].id} was queued again")
    await refreshed(page)
    assert len(posts) == 1
    assert [(await ref.info()).status for ref in refs] == ["buried", "pending"]


async def test_no_button_works_while_an_action_is_under_way(app, admin, page, site):
    await Mail().dispatch()
    held = []
    await page.route("**/pause?*", lambda route: held.append(route))
    await page.goto(f"{site}/")
    await button(page, "Pause").click()
    await expect(button(page, "Pause")).to_be_disabled()
    await button(page, "Pause").click(force=True)
    await refreshed(page)
    (route,) = held
    await route.continue_()
    await button(page, "Resume").click()
    await expect(page.locator("#notice")).to_contain_text("“default” was resumed")


async def test_an_action_keeps_the_filter_the_page_and_the_scroll_and_its_notice_goes(app, page, site):
    refs = await app.dispatch_many([Mail()] * 90, queue="bulk")
    asked = answer_dialogs(page)
    await page.goto(f"{site}/jobs?status=pending&queue=bulk")
    await page.get_by_role("link", name="Older").click()
    await expect(page.locator("tbody tr")).to_have_count(40)
    address = page.url
    await button(page.locator(f"#job-{refs[5].id}"), "Cancel").click()
    await expect(page.locator("#notice")).to_have_text(f"Job #{refs[5].id} was cancelled.")
    await expect(page.locator("tbody tr")).to_have_count(39)
    await expect(page.locator(f"#job-{refs[4].id}")).to_be_in_viewport()
    assert (page.url, asked) == (address, [f"Cancel mail #{refs[5].id}?"])
    await expect(page.locator("#notice")).to_be_empty()


async def test_an_action_that_fails_says_why_on_the_same_page(app, admin, page, site):
    await buried(app)
    await page.goto(f"{site}/jobs")
    await page.route("**/jobs", lambda route: route.abort())  # The page does not learn of the purge.
    await admin.purge("buried")
    await button(page, "Retry").click()
    await expect(page.locator("#notice")).to_contain_text("There is no job")
    assert page.url == f"{site}/jobs"


async def test_retry_all_once_confirmed_retries_what_it_named(app, page, site):
    await app.dispatch_many([Mail(fails=True), Invoice(fails=True), Invoice(fails=True)], queue="billing")
    await app.worker().drain()
    asked = answer_dialogs(page)
    address = f"{site}/jobs?status=buried&queue=billing&name=invoice"
    await page.goto(address)
    await button(page, "Retry all").dblclick()
    await expect(page.locator("#notice")).to_have_text(
        "Queued again: 2 buried jobs named “invoice”, in the queue “billing”."
    )
    await expect(page.locator("main")).to_contain_text("No buried jobs")
    assert (page.url, asked) == (address, ["Retry 2 buried jobs named “invoice”, in the queue “billing”?"])
    assert await counts(app) == {"buried": 1, "pending": 2}
