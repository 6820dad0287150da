"""From a limit to its holders and waiters, and mending what holds them back."""

import re

import pytest
from playwright.async_api import expect

from queuety_async import Job, SlowDown, acquire, current_job
from queuety_async.middleware import (
    CircuitBreaker,
    ConcurrencyLimited,
    HonoursRetryAfter,
    RateLimited,
    ThrottlesExceptions,
)
from tests.admin.test_overrides import fail
from tests.limits.test_acquire import passes
from tests.support import has_counts, held_until, reaches

from .jobs import MARKUP, Mail
from .reading import answer_dialogs, button, press, words

THROTTLE = ThrottlesExceptions(5, decay_minutes=0.01, key="sms")


class Render(Job, name="render"):
    stuck: bool = False

    def middleware(self):
        return [ConcurrencyLimited(2, "renderer")]

    async def handle(self):
        await held_until("never" if self.stuck else "go")


class Sms(Job):
    def middleware(self):
        return [THROTTLE]

    async def handle(self):
        current_job().progress(1)
        await held_until()


async def test_a_limit_leads_to_each_tenants_waiters_and_says_when_they_will_start(app, page, site):
    await app.dispatch_many([Mail("smtp", under="rate")] * 4, tenant="acme")
    async with app.worker():
        await has_counts(app, completed=1, waiting=3)
        small = await Mail("smtp", under="rate").dispatch(tenant="globex")
        await reaches(small, "waiting")
        await page.goto(f"{site}/limits")
        await expect(page.locator("#limits tbody")).to_contain_text("clears in about 4 h")
        await page.get_by_role("link", name="smtp").click()
        await expect(page.locator("#clears")).to_contain_text("in about 4 h (at the limit's rate)")
        await expect(page.locator("#tenants a.count")).to_have_text(["3", "1"])
        await page.locator("#tenant-globex a.count").click()
        await expect(page.locator("tbody .id")).to_have_text([f"#{small.id}"])
        await page.get_by_role("link", name=f"mail #{small.id}").click()
        await expect(page.locator("#starts")).to_contain_text("It starts in about 2 h")
    await expect(page.locator("#starts")).to_contain_text("cannot be known: no live worker")


async def test_the_count_of_waiters_with_no_tenant_leads_to_those_alone(app, page, site):
    await app.dispatch_many([Mail("smtp", under="rate")] * 3, tenant="acme")
    async with app.worker():
        await has_counts(app, completed=1, waiting=2)
        await reaches(own := await Mail("smtp", under="rate").dispatch(), "waiting")
    await page.goto(f"{site}/limits")
    await page.get_by_role("link", name="smtp").click()
    await page.locator("#tenants a.count", has_text="1").click()
    await expect(page.locator("#chips")).to_contain_text("with no tenant")
    await expect(page.locator("tbody .id")).to_have_text([f"#{own.id}"])


async def test_a_max_is_overridden_beside_the_codes_and_restored(app, page, site):
    await app.dispatch_many([Mail(MARKUP, under="rate")] * 4)
    async with app.worker():
        await has_counts(app, completed=1, waiting=3)
        await page.goto(f"{site}/limits")
        await page.locator("#limits a.name").click()
        await page.get_by_label("New max").fill("3")
        await button(page, "Override").click()
        await expect(page.locator("#notice")).to_contain_text(f"“{MARKUP}” was set to 3 per 3600 s")
        await expect(page.locator("#rule")).to_contain_text(re.compile(r"Code's max\s*1\s*Override\s*3"))
        await has_counts(app, completed=3, waiting=1)
        await button(page, "Remove override").click()
        await expect(page.locator("#rule")).to_contain_text(re.compile(r"Override\s*none"))
        await expect(button(page, "Remove override")).to_have_count(0)


async def test_beside_a_stuck_job_no_finished_one_is_named_as_a_holder(app, page, site, journal):
    async with app.worker(shutdown_grace=0):
        stuck, other = await app.dispatch_many([Render(stuck=True), Render()])
        await page.goto(f"{site}/limit?key=renderer")
        holders = page.locator("#holders td:first-child")
        await expect(holders).to_contain_text([f"#{stuck.id}", f"#{other.id}"])
        journal.release()
        await reaches(other, "completed")
        async with acquire(ConcurrencyLimited(2, "renderer")):
            await page.reload()
            first, second = await holders.all_inner_texts()
    assert (first.split()[0], second.strip()) == (f"#{stuck.id}", "1 slot of acquire()")
    await expect(page.locator("#unused")).to_contain_text("not in use")


async def test_a_throttle_that_lets_five_in_at_a_time_says_so_and_is_reset(app, page, site, journal):
    for _ in range(5):
        await fail(THROTTLE)
    await app.dispatch_many([Sms()] * 50)
    async with app.worker(shutdown_grace=0):
        await has_counts(app, processing=5, waiting=45)
        await page.goto(f"{site}/limits")
        await expect(page.locator("#limits .badge.warn")).to_have_text("probation")
        await expect(page.locator("#limits tbody")).to_contain_text(re.compile(r"lets 5 in at a time\s+45\s"))
        asked = answer_dialogs(page)
        await button(page, "Reset").click()
        await has_counts(app, processing=50)
        await expect(page.locator("#limits .badge.good")).to_have_text("open")
    assert "“sms”" in asked[0]


@pytest.mark.parametrize(
    ("guard", "error", "shown"),
    [
        (HonoursRetryAfter("k"), SlowDown(600), "paused opens in"),
        (CircuitBreaker("k", min_calls=1, window=3600), KeyError(), "failures in 3600 s (tripped|probing)"),
        (RateLimited(1000, 3600, "k", adaptive=True), SlowDown(), "adapted to"),
    ],
)
async def test_any_closed_gate_is_reopened_and_others_with_its_key_are_not(app, web, guard, error, shown):
    await fail(bystander := ThrottlesExceptions(1, key="k"))
    with pytest.raises(type(error)):
        async with acquire(guard):
            raise error
    assert not await passes(bystander)  # This also waits for the failure to be reported.
    path = f"/limit?key=k&kind={type(guard).__name__}"
    assert re.search(shown, words(await web.get("/limits")))
    assert ("Learned rate" in words(await web.get(path))) == isinstance(guard, RateLimited)
    assert "“k” was reset" in await press(web, path, "(?:Reopen|Reset)")
    assert (await passes(guard), await passes(bystander)) == (True, False)


async def test_a_blocked_key_is_found_from_the_first_page_and_its_head_retried_or_passed(app, page, site):
    heads = {}
    for key in "first", "second":
        heads[key], *_ = await app.dispatch_many([Mail(fails=True), Mail(), Mail()], in_order=key)
    async with app.worker():
        await has_counts(app, buried=2, waiting=4)
        await page.goto(f"{site}/")
        await expect(page.locator("#blocked")).to_contain_text("2 order keys")
        await page.locator("#blocked a").click()
        await expect(page.locator("tbody tr")).to_contain_text(["ConnectionError: cannot send"] * 2)
        app.state.mended = True
        await button(page, f"Retry #{heads['first'].id}").click()
        await has_counts(app, buried=1, waiting=2, completed=3)

        await page.goto(f"{site}/limits")
        await page.locator("#blocked a.count").click()
        await page.locator("tbody a.name").first.click()
        await expect(page.locator("#starts")).to_contain_text(f"job {heads['second'].id} must be retried or passed")
        answer_dialogs(page)
        await button(page, "Let the rest pass").click()
        await expect(page.locator("#notice")).to_contain_text("“second”")
        await has_counts(app, buried=1, completed=5)
        await expect(page.locator("#status")).to_have_text("completed")


async def test_blocked_keys_come_in_pages_and_a_key_that_goes_on_is_not_among_them(app, web):
    for n in range(51):
        await Mail(fails=True).dispatch(in_order=f"key {n:02}")
    await Mail(fails=True).dispatch(in_order="goes on", block_on_burial=False)
    await app.worker().drain()
    assert "All 51" in words(await web.get("/limits"))
    assert re.findall(r"key \d\d", words(await web.get("/blocked?offset=50"))) == ["key 50"]
