"""Reading pages and pressing their buttons, with and without a browser."""

import html
import re

# A page that is listed here is checked for broken links, markup, outages and a phone's width.
PAGES = ["/", "/jobs", "/errors", "/limits", "/workers", "/flows", "/schedules"]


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


def button(within, label):
    return within.get_by_role("button", name=label, exact=True)


async def refreshed(page):
    """Wait until the page has shown a reading that began after this call. The second begins once the first is shown."""
    for _ in range(2):
        await page.wait_for_event("request", lambda request: request.resource_type == "fetch")


def answer_dialogs(page, *, accept=True):
    """Returns the list of the questions that the page goes on to ask."""
    asked = []

    async def answer(dialog):
        asked.append(dialog.message)
        await (dialog.accept() if accept else dialog.dismiss())

    page.on("dialog", answer)
    return asked
