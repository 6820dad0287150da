"""The first page's states, counts and chart, and the workers' page."""

import re

from playwright.async_api import expect

from queuety_async import Job
from tests.support import reaches, sql

from .jobs import Mail
from .reading import words
from .test_layout import CUT_OFF


class Elsewhere(Job, name="elsewhere"):
    """Worker processes that load only `jobs.py` do not define this."""

    async def handle(self):
        pass


async def test_a_queue_names_the_classes_that_no_worker_defines_even_while_it_runs_others(app, page, site, workers):
    await workers.start(module="tests.dashboard.jobs")
    foreign = await Elsewhere().dispatch()
    await reaches(await Mail(held=True).dispatch(), "processing")
    await reaches(await Mail().dispatch(queue="mail"), "completed")
    await page.goto(f"{site}/")
    await expect(page.locator("tbody .badge")).to_have_text(["unknown jobs", "active"])
    await page.get_by_role("link", name="elsewhere").click()
    await page.get_by_role("link", name=f"elsewhere #{foreign.id}").click()
    await expect(page.locator("#starts")).to_contain_text("no worker on the queue 'default' defines elsewhere")


async def test_every_one_of_many_unserved_queues_says_so(app, web, workers):
    await workers.start(module="tests.dashboard.jobs")
    for n in range(8):
        await Elsewhere().dispatch(queue=f"q{n}")
    assert re.findall(r'class="badge (\w+)">([^<]*)', (await web.get("/")).text) == [("bad", "unknown jobs")] * 8


async def test_the_chart_reaches_back_a_week_and_a_bar_leads_to_its_jobs(app, page, site):
    old = await app.dispatch_many([Mail()] * 3)
    await app.worker().drain()
    await sql(app, "UPDATE queuety.job_counts SET at = at - interval '6 days'")
    await sql(app, "UPDATE queuety.history SET finished_at = finished_at - interval '6 days'")
    app.retention = None
    await Mail().dispatch()
    await app.worker().drain()
    await app.db.fetch("compact_job_counts")
    await page.goto(f"{site}/")
    for span, finished in ("1 d", "1 finished"), ("7 d", "4 finished"):
        await page.get_by_role("link", name=span, exact=True).click()
        await expect(page.locator(".legend .completed")).to_have_text(finished)
    await page.locator(".chart a[href]").first.click()
    await expect(page.locator("tbody .id")).to_have_text([f"#{ref.id}" for ref in reversed(old)])


async def test_a_count_in_the_millions_stays_on_one_line(app, page, site):
    await sql(app, "INSERT INTO queuety.job_counts (queue, status, n) VALUES ('default', 'completed', 123456789)")
    await page.goto(f"{site}/")
    for width in 390, 1280:
        await page.set_viewport_size({"width": width, "height": 800})
        assert len({(await count.bounding_box())["height"] for count in await page.locator(".tile b").all()}) == 1
        assert await page.evaluate(CUT_OFF) == []


async def test_a_workers_count_leads_to_the_jobs_that_it_runs(app, web, journal):
    async with app.worker(["a"], shutdown_grace=0), app.worker(["b"], shutdown_grace=0):
        refs = [await Mail(held=True).dispatch(queue=queue) for queue in "ab"]
        worker = [(await reaches(ref, "processing")).worker for ref in refs][-1]
        assert f'/jobs?worker={worker}"' in (await web.get("/workers")).text
        assert re.findall(r"mail #(\d+)", words(await web.get(f"/jobs?worker={worker}"))) == [str(refs[-1].id)]
