"""In a browser: from a symptom to its jobs, and mending all of them."""

import re

from playwright.async_api import expect

from queuety_async import Batch, Chain
from queuety_async.admin import search
from queuety_async.dashboard import search as search_pages
from tests.admin.jobs import Call, Charge, Note, Refund
from tests.support import counts, has_counts

from .reading import answer_dialogs, button, links, words
from .sites import behind_proxy, host_app


async def lists(page, *refs):
    await expect(page.locator("#found tbody .id")).to_have_text([f"#{ref.id}" for ref in refs])


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


async def test_filters_combine_show_their_count_and_come_off_one_by_one(app, page, site):
    other_tenant = await Note({"lines": [{"order_id": 4711}]}).dispatch(tenant="zenith")
    wanted = await Note({"event": {"order_id": "4711", "paid": True}}).dispatch(tenant="acme")
    other_class = await Charge(order_id=4711).dispatch(tenant="acme")
    await Note({"order_id": 47110}).dispatch(tenant="acme")
    await page.goto(f"{site}/jobs")
    await page.get_by_text("More filters").click()
    await page.get_by_label("Payload field").fill("order_id=4711")
    await page.keyboard.press("Enter")
    await lists(page, other_class, wanted, other_tenant)
    await expect(page.locator("#count")).to_have_text("3 jobs")

    await page.get_by_text("More filters").click()
    typed = {"Tenant": "acme", "Part of the name": "SENDnote", "And payload field": "paid=true", "Since": "1h"}
    for label, text in typed.items():
        await page.locator(".fields").get_by_label(label).fill(text)
    await button(page, "Find").click()
    await lists(page, wanted)
    await link(page, "Pending 1").click()
    for chip in "where paid=true", "with “SENDnote” in the name":
        await link(page, f"Remove: {chip}").click()
    await lists(page, other_class, wanted)
    assert page.url == f"{site}/jobs?status=pending&where=order_id%3D4711&tenant=acme&since=1h"


async def test_the_search_box_takes_text_a_field_or_an_id(app, page, site):
    first, second = await app.dispatch_many([Note("Ada Lovelace"), Note({"n": 1})])
    await page.goto(f"{site}/jobs")
    for text, ref in (" lovelace ", first), ("n=1", second), ("ADA", first), ("1", second):
        await page.get_by_role("searchbox").fill(text)
        await page.keyboard.press("Enter")
        await lists(page, ref)
    await expect(page.locator("#by-id .id")).to_have_text(f"#{first.id}")
    await page.get_by_role("searchbox").fill(f"#{second.id}")
    await page.keyboard.press("Enter")
    await expect(page).to_have_url(f"{site}/jobs/{second.id}")


async def test_a_bad_filter_can_be_put_right_where_it_was_typed(app, page, site):
    ref = await Note().dispatch(tenant="acme")
    await page.goto(f"{site}/jobs?tenant=acme&since=yesterday")
    await expect(page.locator("#problem")).to_contain_text("Since must be a time such as")
    await page.get_by_label("Since").fill("1d")
    await page.keyboard.press("Enter")
    await lists(page, ref)
    await expect(page.locator("#chips")).to_contain_text("acme")


async def test_a_long_search_says_how_far_it_has_looked_and_goes_on_when_asked(app, page, tls, monkeypatch):
    monkeypatch.setattr(search, "FIRST_STRETCHES", (9, 9))
    monkeypatch.setattr(search_pages, "QUICK_LOOK", 0)
    monkeypatch.setattr(search_pages, "LONG_LOOK", 0)
    refs = await app.dispatch_many([Note({"n": n % 45}) for n in range(100)])
    async with behind_proxy(host_app(app), tls) as site:
        await page.goto(f"{site}/jobs?where=n=5")
        await lists(page, refs[95])
        await expect(page.locator("#count")).to_have_text("At least 1 job")
        await expect(page.locator("#reach")).to_contain_text(f"as far as job #{refs[80].id}, dispatched about")
        await link(page, "Keep looking").click()
        await expect(page.locator("#pulse")).to_have_text("Not updating")
        await lists(page, refs[95])
        monkeypatch.setattr(search_pages, "LONG_LOOK", 7)
        await link(page, "Keep looking").click()
        await lists(page, refs[50], refs[5])
        await expect(page.locator("#count")).to_have_text("3 jobs")
        await expect(page.locator("#reach")).to_have_count(0)


async def test_an_error_group_leads_to_its_jobs_and_is_retried_whole(app, page, site):
    buried = await app.dispatch_many([Charge("declined", n) for n in range(3)])
    retrying = await Charge("declined", 9).dispatch(max_attempts=2)
    await app.dispatch_many([Charge("expired"), Refund("declined")])
    await app.worker().drain()
    asked = answer_dialogs(page)
    await page.goto(f"{site}/")
    await link(page, "Errors").click()
    await expect(page.locator("tbody tr")).to_have_count(3)
    group = page.locator("tbody tr").first
    await expect(group).to_contain_text(re.compile(r"ValueError\s+card of order 9.*jobs.py:\d+ in handle", re.DOTALL))
    for count, refs in ("4", [retrying, *buried[::-1]]), ("3", buried[::-1]), ("1", [retrying]):
        await link(group, count).click()
        await lists(page, *refs)
        await page.go_back()
    await button(group, "Retry buried").click()
    await expect(page.locator("#notice")).to_contain_text("Queued again: 3 buried jobs named “billing.Charge”")
    (question,) = asked
    assert re.fullmatch(
        r"Retry 3 buried jobs named “billing.Charge”, that failed with ValueError, raised at .*", question
    )
    assert (page.url, await counts(app)) == (f"{site}/errors", {"pending": 4, "buried": 2})


async def test_cancel_all_takes_only_what_its_question_counted(app, page, site):
    await app.dispatch_many([Note({"a": 1, "b": 2})] * 60, tenant="acme")
    spared = [await Note({"a": 1}).dispatch(tenant="acme")]
    asked = []

    async def accept_late(dialog):
        asked.append(dialog.message)
        spared.append(await Note({"a": 1, "b": 2}).dispatch(tenant="acme"))
        await dialog.accept()

    page.on("dialog", accept_late)
    address = f"{site}/jobs?status=pending&where=a%3D1&where=b%3D2&tenant=acme"
    await page.goto(address)
    await expect(page.locator("#count")).to_have_text("60 jobs")
    await button(page, "Cancel all").click()
    await expect(page.locator("#notice")).to_contain_text("Cancelled: 60 pending jobs")
    await lists(page, spared[1])
    assert (page.url, asked) == (address, ["Cancel 60 pending jobs of the tenant “acme”, where a=1, where b=2?"])
    assert await counts(app) == {"cancelled": 60, "pending": 2}


async def test_a_bulk_button_whose_jobs_have_gone_asks_nothing(app, admin, page, site):
    await Note().dispatch()
    asked = answer_dialogs(page)
    await page.goto(f"{site}/jobs?status=pending")
    await page.route("**/jobs?status=pending", lambda route: route.abort())  # The page does not learn of the purge.
    await admin.purge("pending")
    await button(page, "Cancel all").click()
    await expect(page.locator("#notice")).to_have_text("Nothing was done: there are 0 pending jobs to cancel.")
    assert asked == []


async def test_a_failed_batch_and_a_blocked_chain_are_run_to_their_ends(app, page, site):
    batch = await Batch([Charge("declined"), Note(), Note()], then=Note()).dispatch()
    chain = await Chain([Charge("declined"), Note()]).dispatch()
    await app.worker(concurrency=1).drain()
    app.state.mended = True
    asked = answer_dialogs(page)
    await page.goto(f"{site}/flows")
    await button(page, "Retry chain").click()
    await expect(page.locator(f"#flow-{chain.id} .badge")).to_have_text("running")
    await page.goto(f"{site}/flows/{batch.id}")
    await expect(page.locator("#why")).to_contain_text("Retrying the batch brings them back")
    await button(page, "Retry batch").click()
    await expect(page.locator("#status")).to_have_text("running")
    await app.worker().drain()
    await expect(page.locator("#status")).to_have_text("completed")
    assert asked == [f"Retry 1 buried job of {flow}, and run it to its end?" for flow in ("chain 2", "batch 1")]
    assert await counts(app) == {"completed": 6}


async def test_a_pruned_batch_shows_its_buried_jobs_at_once_and_its_buried_callback(app, admin, page, site):
    jobs = [Note()] * 280 + [Charge("declined")] * 20
    batch = await Batch(jobs, allow_failures=True, then=Refund("declined")).dispatch()
    await app.worker().drain()
    await admin.purge("completed")
    await page.goto(f"{site}/flows")
    await expect(page.locator("tbody .badge.bad")).to_have_text("callback buried")
    await page.locator("tbody .name").click()
    await expect(page.locator("#members tbody .id")).to_have_text([f"#{ref.id}" for ref in batch.jobs[280:]])
    await expect(page.locator("#members header")).to_contain_text("280 of them have been pruned")
    await expect(page.locator("#status")).to_contain_text("callback buried")
    await expect(page.locator("#callbacks .why")).to_contain_text("ValueError: card of order 0 was declined")
    await link(page, "Buried 20").click()
    await lists(page, *batch.jobs[:279:-1])


async def test_a_row_gives_the_true_why_and_offers_only_a_retry_that_works(app, admin, page, site):
    recovered = await Charge("expired").dispatch()
    await app.worker().drain()
    app.state.mended = True
    await admin.retry([recovered.id])
    await app.worker().drain()
    app.state.mended = False
    buried = await Charge("declined").dispatch()
    await app.worker().drain()
    chain, alone = await Chain([Note(), Note()]).dispatch(), await Note().dispatch()
    await chain.cancel()
    await alone.cancel()
    await page.goto(f"{site}/jobs")
    await expect(page.locator(f"#job-{recovered.id} .why")).to_be_empty()
    await expect(page.locator(f"#job-{buried.id} .why")).to_have_text("ValueError: card of order 0 was declined")
    offered = page.locator("tbody tr").filter(has=button(page, "Retry"))
    await expect(offered.locator(".id")).to_have_text([f"#{alone.id}", f"#{buried.id}"])


async def test_every_count_leads_to_that_many_jobs(app, web):
    batch = await Batch([Note(), Note(), Charge("declined")], allow_failures=True, then=Note()).dispatch()
    await Chain([Note(), Charge("expired"), Note(), Note()]).dispatch()
    await Charge("declined").dispatch(max_attempts=2, tenant="acme")
    await app.worker().drain()
    for path in "/jobs", "/jobs?q=declined", "/errors", "/errors?tenant=acme", "/flows", f"/flows/{batch.id}":
        anchors = re.findall(r'<a [^>]*href="([^"]*/jobs[^/"]*)"[^>]*>(.*?)</a>', (await web.get(path)).text, re.DOTALL)
        counted = [(href, match[1]) for href, inner in anchors if (match := re.search(r"(?:^|>)(\d+)\b", inner))]
        assert counted, path
        for href, count in counted:
            response = await web.get("http://host" + href.replace("&amp;", "&"))
            assert response.text.count('<tr id="job-') == int(count), (path, href)


async def test_the_list_takes_a_limit_an_order_key_and_iso_times(app, web):
    await Call("crm").dispatch()
    async with app.worker():
        await has_counts(app, completed=1)
        waiter = await Call("crm").dispatch(in_order="a&b")
        await has_counts(app, completed=1, waiting=1)
    since = (await waiter.info()).created_at.isoformat()
    for params in {"limit": "crm", "limit_kind": "RateLimited"}, {"order_key": "a&b"}, {"since": since}:
        assert re.findall(r"Call #(\d+)", words(await web.get("/jobs", params=params))) == [str(waiter.id)]
    assert "1 job" in words(await web.get("/jobs", params={"until": since, "status": "completed"}))
    (partial,) = [each for each in links(await web.get("/jobs?name=call")) if "name_contains" in each]
    assert "2 jobs" in words(await web.get(partial))


async def test_a_question_fixes_the_moment_that_a_relative_time_stands_for(app, web):
    await Note().dispatch()
    (answer,) = links(await web.get("/jobs/cancel-all?until=0s"), "action")
    assert re.search(r"until=\d{4}-", answer)
    assert "Cancelled: 1 unfinished job before" in words(await web.post(answer))
