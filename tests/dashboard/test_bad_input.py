"""Hostile text and impossible requests."""

import re

import httpx
import pytest

from queuety_async import Batch
from queuety_async.admin import Admin
from tests.support import eventually, reaches

from .jobs import MARKUP, Mail
from .reading import PAGES, links, press, words
from .sites import PREFIX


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
        ("GET /jobs?where=order_id", 400, "takes FIELD=VALUE"),
        ("GET /jobs?since=soon", 400, "must be a time such as"),
        ("GET /jobs?until=0001-01-01T00:00%2B10:00", 400, "must be in a year"),
        ("GET /errors?flow=7", 404, "no chain or batch 7"),
        ("GET /jobs/retry-all?status=completed", 400, "not completed ones"),
        ("POST /jobs/cancel-all?as_of=1s&count=" + "9" * 30, 400, "must be from 0"),
        ("POST /flows/7/retry", 404, "no chain or batch 7"),
        ("GET /?queue=typo", 404, "no queue 'typo'"),
        ("GET /flows/7", 404, "no chain or batch 7"),
        ("GET /static/missing.css", 404, "Not Found"),
        ("GET /jobs/7/retry", 405, "Not Allowed"),
        ("POST /jobs/7/retry", 404, "There is no job 7"),
        ("POST /queues/pause", 400, "must not be empty"),
        ("POST /limits/reset?key=typo", 404, "No limit in use"),
        ("GET /limit", 400, "must not be empty"),
        ("GET /limit?key=k&window=soon", 400, "number of seconds"),
        ("GET /limit?key=k&window=nan", 400, "more than 0"),
        ("POST /limits/override?key=k", 400, "must be a whole number"),
        ("POST /schedules/run?name=typo", 404, "no schedule 'typo'"),
        ("POST /jobs/7/signal?name=go", 400, "must be JSON"),
        ("GET /jobs/7/children", 404, "There is no job 7"),
        ("GET /jobs/7/children?status=lost", 400, "not 'lost'"),
    ],
)
async def test_bad_input_gets_a_page_that_names_it(web, request_line, status, message):
    response = await web.request(*request_line.split())
    assert message in words(response, status)
    assert f"http://host{PREFIX}/static/dashboard.css" in links(response)


@pytest.mark.parametrize("name", ["count", "subject", "span", "offset", "before", "after", "q", "flow", "since"])
@pytest.mark.parametrize("digits", [30, 400, 5000])
async def test_a_huge_number_is_never_a_server_error(app, web, name, digits):
    batch = await Batch([Mail()]).dispatch()
    for path in *PAGES, f"/flows/{batch.id}":
        response = await web.get(path, params={"done": "retried-all", name: "9" * digits})
        assert response.status_code in (200, 400), path


@pytest.mark.parametrize("back", ["//elsewhere.invalid", "https://elsewhere.invalid", "/../..", "/\\x", "?path=x"])
async def test_an_action_leads_back_only_within_the_dashboard(app, web, back):
    await Mail().dispatch()
    response = await web.post("/queues/pause", params={"queue": "default", "back": back}, follow_redirects=False)
    assert response.headers["location"].startswith(f"{PREFIX}/?")
