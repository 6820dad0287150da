"""A job's own page tells the truth about how it ended, and leaves nothing out unsaid."""

from playwright.async_api import expect

from queuety_async import Chain

from .jobs import Mail, buried
from .reading import button


async def test_a_burial_gives_its_error_and_a_completed_retry_does_not(app, page, site):
    ref = await buried(app)
    await page.goto(f"{site}/jobs/{ref.id}")
    await expect(page.locator("#why")).to_contain_text("Why it was buried ConnectionError: cannot send")
    await button(page, "Retry").click()
    await expect(page.locator("#starts")).to_contain_text("cannot be known: no live worker")
    await page.mouse.move(0, 0)
    app.state.mended = True
    await app.worker().drain()
    await expect(page.locator("#status")).to_have_text("completed")
    await expect(page.locator("#why")).to_have_count(0)


async def test_a_cancelled_step_of_a_chain_offers_no_retry_and_says_why(app, page, site):
    chain = await Chain([Mail(), Mail()]).dispatch()
    await chain.cancel()
    await page.goto(f"{site}/jobs/{chain.jobs[1].id}")
    await expect(page.locator("#why")).to_contain_text("It cannot be retried")
    await expect(button(page, "Retry")).to_have_count(0)


async def test_a_payload_whose_middle_is_left_out_says_so_and_opens_whole(app, page, site):
    ref = await Mail("a " * 35_000 + "middle" + " z" * 35_000).dispatch()
    await page.goto(f"{site}/jobs/{ref.id}")
    await expect(page.locator("#payload pre")).to_contain_text("characters are left out here")
    await page.get_by_role("link", name="Open all of it").click()
    await expect(page.locator("body")).to_contain_text("a middle z")
