"""The dashboard: mounted in FastAPI, as its own server, and in a browser."""

import asyncio
import html
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI, HTTPException
from fastapi.responses import RedirectResponse
from playwright.async_api import async_playwright, expect

from queuety_async import Batch, Chain, Job, Queuety, current_job
from queuety_async.admin import Admin
from queuety_async.dashboard import Dashboard
from queuety_async.middleware import ConcurrencyLimited, RateLimited, ThrottlesExceptions
from tests.rig import Server
from tests.support import EXECUTABLE, counts, eventually, has_counts, held_until, reaches, sql

PREFIX = "/ops/job%20queue"
PAGES = ["/", "/jobs", "/limits", "/workers", "/flows", "/schedules"]
MARKUP = "\"'><img src=x onerror=alert(1)>{{7*7}}&amp;"


class Mail(Job, name="mail", max_attempts=1):
    text: str = ""
    fails: bool = False
    held: bool = False
    under: str = ""

    def middleware(self):
        key = self.text or None
        layers = {"rate": RateLimited(1, 3600, key), "one": ConcurrencyLimited(1, key)}
        return [(layers | {"throttle": ThrottlesExceptions(1, 60, key)})[self.under]] if self.under else []

    async def handle(self):
        if self.held:
            current_job().progress(3, 4, self.text)
            await held_until()
        if self.fails and not getattr(current_job().app.state, "mended", False):
            raise ConnectionError(f"cannot send {self.text}")
        return self.text


def mounted(app, authorize=lambda request: True):
    api = FastAPI()
    api.state.operator = "ada"
    api.mount("/ops/job queue", Dashboard(app, authorize=authorize))
    return httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url=f"http://host{PREFIX}", follow_redirects=True)


@pytest.fixture
async def web(app):
    async with mounted(app) as client:
        yield client


def words(response, status=200):
    """What a reader sees."""
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def links(response, attribute="href|src"):
    return ["http://host" + html.unescape(link) for link in re.findall(f'(?:{attribute})="([^"]*)"', response.text)]


async def press(web, path, label):
    """Submit the first form on a page whose button has this label."""
    action = re.search(f'action="([^"]*)"[^>]*><button[^>]*>{label}<', (await web.get(path)).text)
    return words(await web.post("http://host" + html.unescape(action[1]), headers={"sec-fetch-site": "same-origin"}))


async def buried(app, **options):
    ref = await Mail(fails=True).dispatch(**options)
    await app.worker().drain()
    return ref


@asynccontextmanager
async def standalone(app, *arguments, **env):
    command = [EXECUTABLE, "dashboard", "--port", "0", "--dsn", app.dsn, "--schema", app.schema, *arguments]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, env=os.environ | env)
    try:
        yield re.search(r"http://\S+", (await process.stdout.readline()).decode())[0]
    finally:
        process.terminate()
        await process.wait()


async def test_every_page_of_an_empty_queue_says_so(web):
    texts = ["No queues yet", "No jobs", "No limit is in use", "No worker is", "No chains", "No schedules"]
    for path, text in zip(PAGES, texts, strict=True):
        assert text in words(await web.get(path))


async def test_every_link_works_and_stays_under_the_prefix(app, web):
    await buried(app, queue="a/b?c&d #é")
    await app.dispatch_many([Mail(under="rate"), Mail(under="rate")])
    async with app.worker():
        await has_counts(app, buried=1, completed=1, waiting=1)
        seen, ahead = set(), {f"http://host{PREFIX}"}
        while ahead:
            seen.add(link := ahead.pop())
            response = await web.get(link)
            assert (response.status_code, link.startswith(f"http://host{PREFIX}")) == (200, True), link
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
    assert (await web.get("/jobs", params={"name": f"#{refs[0].id}"})).url.path.endswith(f"/jobs/{refs[0].id}")


async def test_a_waiting_job_shows_its_limit_and_who_holds_it(app, web, journal):
    async with app.worker(concurrency=7):
        holder = await Mail("smtp", held=True, under="one").dispatch()
        await reports_progress(holder)
        waiter = await Mail("smtp", under="one").dispatch()
        await reaches(waiter, "waiting")
        row = f"smtp ConcurrencyLimited 1 at a time 1 / 1 full 1 #{holder.id} on worker"
        assert row in words(await web.get("/limits"))
        assert re.search(f"Why it waits .* {row}", words(await web.get(f"/jobs/{waiter.id}")))
        assert "No limit matches" in words(await web.get("/limits?search=imap"))
        assert "Progress 3 of 4" in words(await web.get(f"/jobs/{holder.id}"))
        assert re.search(rf"pid {os.getpid()} alive \d / 7 all", words(await web.get("/workers")))
        assert "was cancelled" in await press(web, f"/jobs/{holder.id}", "Cancel")
        await has_counts(app, cancelled=1, completed=1)


async def reports_progress(ref):
    async def has_progress():
        return (await ref.info()).progress

    await eventually(has_progress)


async def test_a_queue_is_paused_and_resumed(app, web):
    await Mail().dispatch(queue=MARKUP)
    assert "was paused" in await press(web, "/", "Pause")
    assert [queue.paused for queue in await Admin(app).queues()] == [True]
    assert "was resumed" in await press(web, "/", "Resume")
    assert [queue.paused for queue in await Admin(app).queues()] == [False]


async def test_retry_all_keeps_to_the_filter_and_a_stale_button_says_so(app, web):
    kept, retried = await buried(app, queue="a"), await buried(app, queue="b")
    assert "queued again: 1." in await press(web, "/jobs?status=buried&queue=b", "Retry all")
    assert [(await ref.info()).status for ref in (kept, retried)] == ["buried", "pending"]
    assert "Nothing was done" in words(await web.post(f"/jobs/{retried.id}/retry"))
    assert "Nothing was done" in words(await web.post(f"/jobs/{kept.id}/cancel"))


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
    assert re.findall(r"mail #(\d+)", words(first) + words(second)) == [str(ref.id) for ref in batch.jobs]
    callback = (await batch.info()).callbacks["then"]
    assert f"Callbacks: then #{callback}" in words(first)
    assert "its then callback" in words(await web.get(f"/jobs/{callback}"))
    assert "No jobs" in words(await web.get(f"/flows/{empty.id}"))


async def test_a_schedule_shows_its_next_run_until_no_worker_declares_it(app, web):
    async def shows(pattern):
        return re.search(pattern, words(await web.get("/schedules")))

    app.schedule(Mail(), cron="0 3 1 1 *", timezone="Europe/Helsinki")
    async with app.worker():
        await eventually(lambda: shows(r"0 3 1 1 \* Europe/Helsinki default in .*-01-01 01:00:00 UTC"))
    await sql(app, "UPDATE queuety.schedules SET seen_at = seen_at - interval '1 hour'")
    assert await shows("stopped no running worker declares it")


async def test_markup_and_escapes_are_text_and_such_a_throttle_can_be_reset(app, web):
    text = f"{MARKUP}\x1b[31m\u202e\x00"
    await Batch([], name=MARKUP).dispatch()
    app.schedule(Mail(), cron="0 3 1 1 *", name=MARKUP)
    async with app.worker(queues=[MARKUP]):
        await eventually(Admin(app).schedules)
        failed = await Mail(text, fails=True, under="throttle").dispatch(queue=MARKUP)
        await reaches(failed, "buried")
        waiter = await Mail(text, under="throttle").dispatch(queue=MARKUP)
        await reaches(waiter, "waiting")
        for path in (
            *PAGES,
            f"/jobs/{failed.id}",
            f"/jobs/{waiter.id}",
            httpx.URL("/jobs", params={"queue": "x" + MARKUP}),
        ):
            response = await web.get(path)
            assert not re.search("<img src=x|[\x00\x1b\u202e]", response.text)
            assert MARKUP[2:] in words(response, response.status_code)
        assert rf"cannot send {MARKUP}\x1b[31m\u202e\x00" in words(await web.get(f"/jobs/{failed.id}"))
        assert "was reset" in await press(web, "/limits", "Reset")
        assert await waiter.result(30) == text


@pytest.mark.parametrize(
    ("request_line", "status", "message"),
    [
        ("GET /jobs/7", 404, "There is no job 7"),
        ("GET /jobs/" + "9" * 30, 400, "id must be from"),
        ("GET /jobs/seven", 404, "no such page"),
        ("GET /jobs?status=lost", 400, "no status 'lost'"),
        ("GET /jobs?queue=typo", 404, "no queue 'typo'"),
        ("GET /jobs?name=%00", 400, "control characters"),
        ("GET /jobs?before=-1", 400, "must be a whole number"),
        ("GET /?queue=typo", 404, "no queue 'typo'"),
        ("GET /flows/7", 404, "no chain or batch 7"),
        ("GET /static/missing.css", 404, "Not Found"),
        ("GET /jobs/7/retry", 405, "Not Allowed"),
        ("POST /jobs/7/retry", 404, "There is no job 7"),
        ("POST /queues/pause", 400, "must not be empty"),
        ("POST /limits/reset?key=typo", 404, "No throttle"),
    ],
)
async def test_bad_input_gets_a_page_that_names_it(web, request_line, status, message):
    response = await web.request(*request_line.split())
    assert message in words(response, status)
    assert f"http://host{PREFIX}/static/dashboard.css" in links(response)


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


def test_mounting_needs_authorize():
    for arguments in {}, {"authorize": None}, {"authorize": True}:
        with pytest.raises(TypeError, match="authorize"):
            Dashboard(Queuety(), **arguments)


async def only_operators(request):
    return request.headers.get("user") == request.app.state.operator


def asks_for_password(request):
    raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})


@pytest.mark.parametrize(
    ("authorize", "status"),
    [
        (only_operators, 403),
        (lambda request: None, 403),
        (lambda request: "an anonymous user", 403),
        (lambda request: RedirectResponse("/login"), 307),
        (asks_for_password, 401),
    ],
)
async def test_whoever_authorize_does_not_allow_sees_and_does_nothing(app, authorize, status):
    ref = await Mail().dispatch()
    async with mounted(app, authorize) as web:
        for method, path in ("GET", "/"), ("GET", "/static/dashboard.js"), ("POST", f"/jobs/{ref.id}/cancel"):
            assert (await web.request(method, path, follow_redirects=False)).status_code == status
    assert await counts(app) == {"pending": 1}


async def test_authorize_sees_the_hosts_request(app):
    async with mounted(app, only_operators) as web:
        assert (await web.get("/", headers={"user": "ada"})).status_code == 200


async def test_a_post_from_another_site_is_refused(app, web):
    ref = await Mail().dispatch()
    for headers in (
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site", "origin": "http://host"},
        {"origin": "http://host:8080"},
        {"origin": "null"},
    ):
        assert "another site" in words(await web.post(f"/jobs/{ref.id}/cancel", headers=headers), 403)
    assert await counts(app) == {"pending": 1}
    assert "was cancelled" in words(await web.post(f"/jobs/{ref.id}/cancel", headers={"origin": "http://host"}))


async def test_the_server_listens_on_loopback_and_needs_its_token(app):
    ref = await Mail().dispatch()
    token = "chosen-" + "x" * 16
    async with standalone(app, QUEUETY_DASHBOARD_TOKEN=token) as url:
        base, query = url.split("/?")
        assert (base.rpartition(":")[0], query) == ("http://127.0.0.1", f"token={token}")
        async with httpx.AsyncClient(base_url=base, trust_env=False, timeout=30) as web:
            for path in *PAGES, "/static/dashboard.js", "/?token=", "/?token=wröng", f"/?{query[:-1]}":
                assert "needs a token" in words(await web.get(path), 403)
            assert (await web.post(f"/jobs/{ref.id}/cancel")).status_code == 403
            assert not web.cookies
            assert "HttpOnly" in (await web.get(url)).headers["set-cookie"]
            assert "Pending 1" in words(await web.get("/jobs"))


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("sys.modules['starlette'] = None", '"dashboard" extra'),
        ("os.environ['QUEUETY_DASHBOARD_TOKEN'] = 'short'", "16 or more"),
        ("pass", "choose another --host or --port"),
    ],
)
def test_a_server_that_cannot_start_says_why_in_one_line(prelude, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        program = f"import os, sys; {prelude}; from queuety_async.cli import main; main()"
        command = [sys.executable, "-c", program, "dashboard", "--port", str(taken.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (1, 1, True), done.stderr


@pytest.fixture
async def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    async with async_playwright() as playwright:
        quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
        browser = await playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{x}" for x in quiet])
        expect.set_options(timeout=45_000)
        yield await browser.new_page(color_scheme="light")
        await browser.close()


async def test_in_a_browser_a_buried_job_is_found_retried_and_seen_to_complete(app, page):
    ref = await buried(app)
    complaints, fetched = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: fetched.append(request.url))
    async with standalone(app) as url:
        await page.goto(url)
        assert "token" not in await page.evaluate("location.href")
        await page.get_by_role("link", name="Buried 1").click()
        await page.get_by_role("link", name=f"mail #{ref.id}").click()
        await expect(page.locator("pre.traceback")).to_contain_text("ConnectionError: cannot send")
        await page.get_by_role("button", name="Retry").click()
        await expect(page.locator("#status")).to_have_text("pending")

        # The pointer is left where Retry was, and the page is not reloaded.
        app.state.mended = True
        await app.worker().drain()
        await expect(page.locator("#status")).to_have_text("completed")

        await page.get_by_role("button", name="light and dark").click()
        await page.reload()
        await expect(page.locator("html")).to_have_css("color-scheme", "dark")
        assert complaints == []
        assert all(each.startswith(url.split("?")[0]) for each in fetched)
    await expect(page.locator("#pulse")).to_have_text("Out of date")
    await expect(page.locator("#status")).to_have_text("completed")
