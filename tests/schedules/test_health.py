"""What is said to be wrong with a schedule."""

from queuety_async import Job
from queuety_async.schedules import list_schedules
from tests.support import eventually, held_until, sql


class Task(Job, name="task", max_attempts=1):
    does: str = ""

    async def handle(self):
        if self.does == "hang":
            await held_until()
        if self.does == "fail":
            raise KeyError("region")


async def problems(admin):
    """They are read for a page, for the filter and for the count, which must agree."""
    found = {each.name: each.problem for each in await admin.schedules() if each.problem}
    troubled = {each.name for each in await list_schedules(admin.app, troubled=True)}
    return found if troubled == found.keys() and await admin.troubled_schedules() == len(found) else None


async def has_problems(admin, **expected):
    async def check():
        return await problems(admin) == expected

    await eventually(check)


async def test_a_hanging_twin_and_a_burial_are_problems_until_they_are_over(app, admin, journal):
    await app.schedules.put("hangs", Task("hang"), every=0.2, unique=True)
    for name in "fails", "works":
        await app.schedules.put(name, Task(name[:4]), cron="0 3 1 1 *")
        await admin.run_schedule(name)
    async with app.worker():
        await has_problems(admin, hangs="held up", fails="buried")
        assert (await app.schedules.get("fails")).explanation == "its last job was buried: KeyError: 'region'"
        assert not (await admin.run_schedule("hangs")).created
        journal.release()
        await app.schedules.put("fails", Task(), cron="0 3 1 1 *")
        await admin.run_schedule("fails")
        await has_problems(admin)


async def test_a_schedule_that_nobody_ticks_is_late_or_stopped_unless_it_is_paused(app, admin):
    app.schedule(Task(), cron="0 3 1 1 *", name="declared")
    await eventually(admin.schedules)
    for name in "stored", "paused":
        await app.schedules.put(name, Task(), every=3600)
    await sql(app, "UPDATE queuety.schedule_rules SET next_run = now() - interval '1 min' WHERE stored")
    await admin.pause_schedule("paused")

    async def lapses():
        await sql(app, "UPDATE queuety.schedule_rules SET seen_at = now() - interval '1 min'")
        return await problems(admin) == {"declared": "stopped", "stored": "late"}

    await eventually(lapses)


async def test_a_replaced_rule_is_never_a_problem(app, admin):
    app.schedule(Task(), cron="0 3 1 1 *", name="report")
    await eventually(admin.schedules)
    old = """INSERT INTO queuety.schedule_rules (name, rule, stored, next_run, check_at, seen_at)
        SELECT 'report', 'every 1 s', false, at, at, at FROM (SELECT now() - interval '31 s') t(at)"""
    await sql(app, "UPDATE queuety.schedule_rules SET seen_at = now() - interval '9 s'")
    await sql(app, old)
    assert [each.rule for each in await admin.schedules()] == ["0 3 1 1 * UTC"]
    assert await problems(admin) == {}


async def test_schedules_are_found_by_a_part_of_their_name_or_their_jobs(app, admin):
    for name in "Nightly 100%", "weekly":
        await app.schedules.put(name, Task(), every=3600)
    for search, count in {"NIGHT": 1, "%": 1, "TASK": 2, "monthly": 0, "\x00": 0}.items():
        assert len((await admin.schedule_page(search=search)).schedules) == count, search
