"""Who may look and act, when the dashboard is mounted in a web app."""

import re

import pytest
from fastapi import HTTPException
from fastapi.responses import HTMLResponse, RedirectResponse
from playwright.async_api import expect

from queuety_async import Batch, Queuety
from queuety_async.dashboard import Dashboard
from tests.support import ROOT, counts

from .jobs import Mail, buried
from .reading import PAGES, button, words
from .sites import behind_proxy, host_app, mounted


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
        (lambda request: RedirectResponse("/login", 302), 302),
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


def raises_redirect(request):
    raise HTTPException(308, headers={"Location": "/login"})


@pytest.mark.parametrize("authorize", [lambda request: RedirectResponse("/login"), raises_redirect])
async def test_a_login_redirect_does_not_repeat_a_post(app, authorize):
    async with mounted(app, authorize) as web:
        response = await web.post("/jobs/1/retry")
    assert (response.request.method, response.url.path) == ("GET", "/login")


@pytest.mark.parametrize(
    ("authorize", "labels"),
    [
        (lambda request: True, {"Pause", "Retry", "Retry all", "Retry buried", "Cancel", "Cancel batch"}),
        (lambda request: request.method == "GET", set()),
        (lambda request: request.method == "GET" or request.url.path.endswith("/retry"), {"Retry"}),
    ],
)
async def test_a_visitor_sees_only_the_buttons_that_they_may_use(app, authorize, labels):
    ref, batch = await buried(app), await Batch([Mail()]).dispatch()
    async with mounted(app, authorize) as web:
        paths = [*PAGES, "/jobs?status=buried", "/jobs/cancel-all", f"/jobs/{ref.id}", f"/flows/{batch.id}"]
        text = "".join([(await web.get(path)).text for path in paths])
    assert set(re.findall('method="post"[^>]*><button[^>]*>([^<]*)', text)) == labels


def the_manuals_authorize():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/dashboard.md").read_text("utf-8"), re.DOTALL)[1], names)
    return names["authorize"]


async def test_the_manuals_authorize_keeps_visitors_out_and_viewers_to_looking(app, page, tls):
    ref = await Mail("a secret").dispatch()
    api, session, logins = host_app(app, the_manuals_authorize()), {}, []

    async def with_session(scope, receive, send):
        if scope["path"] == "/login":
            logins.append(scope["method"])
            return await HTMLResponse("<h1>Sign in</h1>")(scope, receive, send)
        await api(scope | {"session": session}, receive, send)

    async with behind_proxy(with_session, tls) as site:
        for path in f"/jobs/{ref.id}", f"/jobs/{ref.id}/payload":
            await page.goto(site + path)
            await expect(page.locator("body")).to_have_text("Sign in")

        session["role"] = "customer"
        assert (await page.goto(f"{site}/jobs/{ref.id}")).status == 403

        session["role"] = "viewer"
        await page.goto(f"{site}/jobs/{ref.id}")
        await expect(page.locator("#payload")).to_contain_text("a secret")
        await expect(button(page, "Cancel")).to_have_count(0)

        async def sign_out_and_accept(dialog):
            session.clear()
            await dialog.accept()

        session["role"] = "operator"
        page.on("dialog", sign_out_and_accept)
        await button(page, "Cancel").click()
        await expect(page.locator("body")).to_have_text("Sign in")
    assert set(logins) == {"GET"}
    assert await counts(app) == {"pending": 1}
