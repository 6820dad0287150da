"""What each page shows."""

import os
import re
from urllib.parse import parse_qs, urlsplit

from queuety_async import Batch, Chain, acquire
from queuety_async.middleware import ConcurrencyLimited
from tests.support import eventually, has_counts, reaches

from .jobs import MARKUP, Mail, buried, reports_progress
from .reading import PAGES, links, press, words
from .sites import PREFIX


async def test_every_page_of_an_empty_queue_says_so(web):
    texts = ["No queues yet", "No jobs", "No errors", "No limit is in use", "No worker is", "No chains", "No schedules"]
    for path, text in zip(PAGES, texts, strict=True):
        assert text in words(await web.get(path))


async def test_every_link_works_and_stays_under_the_prefix(app, web):
    await buried(app, queue="a/b?c&d #é")
    await app.dispatch_many([Mail(under="rate"), Mail(under="rate")])
    async with app.worker():
        await has_counts(app, buried=1, completed=1, waiting=1)
        seen, shapes, ahead = set(), set(), {f"http://host{PREFIX}"}
        while ahead:
            seen.add(link := ahead.pop())
            assert link.startswith(f"http://host{PREFIX}"), link
            # Filters combine in thousands of ways, and times make new links for ever. So one of each shape is followed.
            address = urlsplit(link)
            if (shape := (address.path, *sorted(parse_qs(address.query)))) not in shapes:
                shapes.add(shape)
                response = await web.get(link)
                assert response.status_code == 200, link
                if "html" in response.headers["content-type"]:
                    ahead |= set(links(response)) - seen
    assert {f"http://host{PREFIX}{path}" for path in [*PAGES, "/jobs/1", "/static/dashboard.css"]} <= seen


async def test_the_overview_counts_and_charts_what_happened(app, web):
    await app.dispatch_many([Mail()] * 3, queue="other")
    await buried(app)
    await Mail().dispatch()
    text = words(await web.get("/"))
    assert "Pending 1 Waiting 0 Processing 0 Completed 3 Skipped 0 Buried 1" in text
    assert "No worker is running" in text

    async def charts(path, finished):
        return re.search(f"Throughput {finished} finished.* 1 failed attempt", words(await web.get(path)))

    await eventually(lambda: charts("/", 3))
    assert await charts("/?queue=default", 0)


async def test_the_list_filters_and_pages(app, web):
    refs = await app.dispatch_many([Mail()] * 60, queue="bulk")
    await Mail().dispatch(queue="other")
    first = await web.get("/jobs?queue=bulk&status=pending&name=mail")
    second = await web.get(next(link for link in links(first) if "before=" in link))
    assert re.findall(r"mail #(\d+)", words(first) + words(second)) == [str(ref.id) for ref in reversed(refs)]
    assert "No jobs" in words(await web.get("/jobs?name=unknown"))
    assert (await web.get("/jobs", params={"q": f"#{refs[0].id}"})).url.path.endswith(f"/jobs/{refs[0].id}")


async def test_a_waiting_job_shows_its_limit_and_who_holds_it(app, web, journal):
    async with app.worker(concurrency=7):
        holder = await Mail("smtp", held=True, under="one").dispatch()
        await reports_progress(holder)
        waiter = await Mail("smtp", under="one").dispatch()
        await reaches(waiter, "waiting")
        row = f"smtp ConcurrencyLimited 1 at a time 1 / 1 full 1 no estimate #{holder.id} on worker"

        async def names_the_holder():
            return row in words(await web.get("/limits"))

        await eventually(names_the_holder)
        assert re.search(f"Why it waits .* {row}", words(await web.get(f"/jobs/{waiter.id}")))
        assert "No limit matches" in words(await web.get("/limits?search=imap"))
        assert "Progress 3 of 4" in words(await web.get(f"/jobs/{holder.id}"))
        assert re.search(rf"pid {os.getpid()} alive \d / 7 all", words(await web.get("/workers")))
        assert "was cancelled" in await press(web, f"/jobs/{holder.id}", "Cancel")
        await has_counts(app, cancelled=1, completed=1)


async def test_a_caller_of_acquire_is_shown_as_a_holder(app, web):
    async with acquire(ConcurrencyLimited(1, key="smtp")):
        assert "1 / 1 full 0 1 slot of acquire()" in words(await web.get("/limits"))


async def test_a_blocked_chain_is_reached_from_its_job_and_cancelled(app, web):
    chain = await Chain([Mail(), Mail(fails=True), Mail()], name=MARKUP).dispatch()
    await app.worker().drain()
    assert f"{MARKUP} chain {chain.id} blocked 1 / 3" in words(await web.get("/flows"))
    job_page = await web.get(f"/jobs/{chain.jobs[2].id}")
    assert f"Its chain blocked Name {MARKUP}" in words(job_page)
    (link,) = (link for link in links(job_page) if "/flows/" in link)
    assert re.findall(r"default (\w+)", words(await web.get(link))) == ["completed", "buried", "waiting"]
    assert "were cancelled" in await press(web, link, "Cancel chain")
    assert (await chain.info()).status == "cancelled"


async def test_a_batch_shows_its_jobs_a_page_at_a_time_and_its_callback(app, web):
    batch = await Batch([Mail()] * 60, then=Mail()).dispatch()
    empty = await Batch([]).dispatch()
    await app.worker().drain()
    first = await web.get(f"/flows/{batch.id}")
    second = await web.get(next(link for link in links(first) if "after=" in link))
    callback = (await batch.info()).callbacks["then"]
    listed = [int(id) for id in re.findall(r"mail #(\d+) {", words(first) + words(second))]
    assert listed == [ref.id for ref in batch.jobs]
    assert f"mail #{callback} then" in words(first)
    assert "its then callback" in words(await web.get(f"/jobs/{callback}"))
    assert "No jobs" in words(await web.get(f"/flows/{empty.id}"))


async def test_schedules_come_in_pages(app, web):
    names = [f"{n:02} & <co>" for n in range(51)]
    for name in names:
        await app.schedules.put(name, Mail(), every=3600)
    first = await web.get("/schedules")
    (following,) = [link for link in links(first) if "/schedules?after=" in link]
    last = words(await web.get(following))
    assert [name for name in names if name in words(first)] == names[:50]
    assert [name for name in names if name in last] == names[50:]
    assert "← First" in last and "Next →" not in last


async def test_a_completed_retry_does_not_show_its_old_error_as_why(app, web):
    ref = await buried(app)
    assert "buried ConnectionError: cannot send" in words(await web.get("/jobs"))
    await press(web, "/jobs", "Retry")
    assert "last error: ConnectionError" in words(await web.get("/jobs"))
    app.state.mended = True
    await app.worker().drain()
    assert "ConnectionError" not in (await web.get("/jobs")).text
    assert "Why" not in words(await web.get(f"/jobs/{ref.id}"))


async def test_a_burial_gives_its_error_as_why(app, web):
    ref = await Mail("it", fails=True).dispatch()
    await app.worker().drain()
    assert "Why it was buried ConnectionError: cannot send it (attempt 1" in words(await web.get(f"/jobs/{ref.id}"))


async def test_retry_is_offered_only_where_it_can_work(app, web):
    chain, batch = await Chain([Mail(), Mail()]).dispatch(), await Batch([Mail()]).dispatch()
    await chain.cancel()
    await batch.cancel()
    for path in f"/jobs?flow={chain.id}&status=cancelled", f"/flows/{chain.id}", f"/jobs/{chain.jobs[1].id}":
        assert ">Retry" not in (await web.get(path)).text
    assert "cannot be retried" in words(await web.get(f"/jobs/{chain.jobs[1].id}"))
    assert "queued again" in await press(web, f"/flows/{batch.id}", "Retry")
    alone = await Mail().dispatch()
    await press(web, f"/jobs/{alone.id}", "Cancel")
    assert "queued again" in await press(web, f"/jobs/{alone.id}", "Retry")


async def test_a_payload_or_result_that_is_too_long_says_so_and_opens_whole(app, web):
    text = "a" * 70_000 + "middle" + "z" * 70_000
    ref = await Mail(text).dispatch()
    await app.worker().drain()
    response = await web.get(f"/jobs/{ref.id}")
    assert len(re.findall(r"\[40,\d{3} characters are left out here\]", words(response))) == 2
    payload, result = [await web.get(link) for link in links(response) if link.endswith(("/payload", "/result"))]
    assert (payload.json()["text"], result.json()) == (text, text)
