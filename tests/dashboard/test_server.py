"""The dashboard as its own server, and its token."""

import re
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from fastapi.responses import HTMLResponse
from playwright.async_api import expect

from .jobs import Mail
from .reading import PAGES, words
from .sites import reverse_proxy, served, standalone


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
            first = await web.get(url)
            assert "HttpOnly" in first.headers["set-cookie"]
            assert token not in first.headers["set-cookie"] + first.text
            jobs = re.search(r'href="(/\w+/jobs)"', first.text)[1]
            assert "Pending 1" in words(await web.get(jobs))
            web.cookies.clear()
            assert "needs a token" in words(await web.get(jobs), 403)
            assert "Pending 1" in words(await web.get(f"/jobs?{query}"))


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


async def test_the_browser_tells_another_local_server_nothing(app, page):
    seen = []

    async def other(scope, receive, send):
        seen.extend(value for name, value in scope["headers"] if name in (b"cookie", b"referer"))
        await HTMLResponse('<link rel="icon" href="data:,">Another server')(scope, receive, send)

    async with standalone(app) as url, served(other) as origin:
        for path in "/", "/jobs":
            await page.goto(url)
            await page.evaluate("url => { location = url }", origin + path)
            await expect(page.locator("body")).to_have_text("Another server")
            assert await page.evaluate("[document.cookie, localStorage.length]") == ["", 0]
    assert seen == []


async def test_a_plain_address_works_only_in_a_browser_that_has_had_the_token(app, page):
    async with standalone(app) as url:
        plain = url.partition("?")[0] + "jobs?status=buried"
        await page.goto(plain)
        await expect(page.locator("body")).to_contain_text("needs a token")
        await page.goto(url)
        await page.wait_for_url(lambda url: "token" not in url)
        await page.goto(plain, wait_until="commit")
        await expect(page.locator("main")).to_contain_text("No buried jobs")


async def test_two_dashboards_on_one_port_can_be_open_through_two_tunnels(app, page):
    """They take turns at the port, which to a browser is the same as one port on two machines."""
    tokens = [{"QUEUETY_DASHBOARD_TOKEN": letter * 16} for letter in "ab"]
    async with standalone(app) as url:
        origin, port = url.partition("/?")[0], str(urlsplit(url).port)
    async with reverse_proxy(origin) as first, reverse_proxy(origin) as second:
        for tunnel, env in zip([first, second], tokens, strict=True):
            async with standalone(app, "--port", port, **env) as url:
                await page.goto(url.replace(origin, tunnel))
        async with standalone(app, "--port", port, **tokens[0]):
            await page.goto(first, wait_until="commit")
            await expect(page.locator("main")).to_contain_text("No queues yet")
