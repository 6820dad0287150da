"""`web` reads pages with no browser. `page` is a browser's tab, and `site` is the dashboard's address for it."""

import shutil
import ssl
import subprocess

import pytest
from playwright.async_api import async_playwright, expect

from .sites import behind_proxy, host_app, mounted, standalone


@pytest.fixture
async def web(app):
    async with mounted(app) as client:
        yield client


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context


@pytest.fixture
async def page():
    """A test fails if a script on its pages raises an error."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    async with async_playwright() as playwright:
        quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
        browser = await playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{x}" for x in quiet])
        expect.set_options(timeout=45_000)
        context = await browser.new_context(color_scheme="light", ignore_https_errors=True, has_touch=True)
        errors = []
        context.on("weberror", lambda event: errors.append(event.error))
        yield await context.new_page()
        await browser.close()
        assert errors == []


@pytest.fixture(params=["standalone", "proxied"])
async def site(request, app, page, tls):
    """A test that takes this runs twice: on the command's server, and under a prefix behind a proxy with TLS."""
    if request.param == "proxied":
        async with behind_proxy(host_app(app), tls) as address:
            yield address
    else:
        async with standalone(app) as url:
            await page.goto(url)
            await page.wait_for_url(lambda url: "token" not in url)
            yield page.url.rstrip("/")
