"""Every page fits a phone, a tablet and a desktop, however long its names are."""

from queuety_async import Chain
from tests.support import eventually, reaches

from .jobs import Mail
from .reading import PAGES

LONG = "shop.integrations.accounting.exports." + "SendMonthlyStatement" * 4
CUT_OFF = """() => [...document.querySelectorAll("a, button, input, select, td, h1, .badge, .id, .tile b, dd")]
    .filter((each) => each.checkVisibility())
    .filter((each) => {
        const box = each.getBoundingClientRect();
        const frame = (each.parentElement.closest("td, .card") ?? document.body).getBoundingClientRect();
        return box.left < frame.left - 1 || box.right > frame.right + 1;
    })
    .map((each) => each.outerHTML.slice(0, 200))"""


class LongNamed(Mail, name=LONG):
    pass


async def test_nothing_is_off_screen_or_cut_off(app, admin, page, site):
    app.schedule(LongNamed(), cron="0 3 1 1 *", timezone="America/Argentina/Buenos_Aires", queue=LONG)
    async with app.worker():
        failed = await LongNamed(LONG * 3, fails=True, under="throttle").dispatch(queue=LONG, tenant=LONG)
        await reaches(failed, "buried")
        waiter = await LongNamed(LONG * 3, under="throttle").dispatch(queue=LONG)
        await reaches(waiter, "waiting")
        chain = await Chain([Mail(), LongNamed(fails=True), Mail()], name=LONG).dispatch()
        await reaches(chain.jobs[1], "buried")
        await eventually(admin.schedules)
        details = [f"/jobs/{failed.id}", f"/jobs/{waiter.id}", f"/flows/{chain.id}", f"/?queue={LONG}"]
        filtered = f"/jobs?name={LONG}&queue={LONG}&where=text={LONG * 3}"
        for path in *PAGES, *details, "/jobs?status=buried", filtered, f"/errors?where={LONG}":
            await page.goto(site + path)
            await page.evaluate("document.querySelector('#filters details')?.setAttribute('open', '')")
            for width in 390, 800, 1100, 1400:
                await page.set_viewport_size({"width": width, "height": 800})
                assert await page.evaluate(CUT_OFF) == [], (path, width)
                assert await page.evaluate("document.documentElement.scrollWidth") <= width, (path, width)
