"""Who is said to hold a limit."""

from queuety_async import Job, acquire, steps
from queuety_async.middleware import ConcurrencyLimited, UniqueJob, WithoutOverlapping
from tests.support import eventually, held_until, reaches, sql


class Heavy(Job, name="heavy"):
    cost: int

    def middleware(self):
        return [ConcurrencyLimited(10, "k", cost=self.cost)]

    async def handle(self):
        await held_until()


class Solo(Job):
    def middleware(self):
        return [UniqueJob("solo")]

    async def handle(self):
        await held_until()


class Approval(Job):
    def middleware(self):
        return [WithoutOverlapping("document")]

    async def handle(self):
        await steps.wait_for("approved")


async def held_by(admin, *expected):
    """Wait until the only limit has these holders, as (worker, slots, job)."""

    async def check():
        limits = (await admin.limits()).limits
        return [[(it.worker, it.slots, it.job) for it in limit.holders] for limit in limits] == [list(expected)]

    await eventually(check)


async def test_jobs_and_callers_are_shown_side_by_side_with_their_costs(app, admin, journal):
    async with app.worker(shutdown_grace=0), acquire(ConcurrencyLimited(10, "k", cost=2)):
        first, second = await app.dispatch_many([Heavy(3), Heavy(4)])
        await held_by(admin, (1, 3, first.id), (1, 4, second.id), (None, 2, None))
        limit = (await admin.limit("k")).limit
    assert (limit.used, limit.holders[0].name) == (9, "heavy")


async def test_a_heartbeat_names_no_job_that_has_ended_or_started_again(app, admin, journal):
    async with app.worker(shutdown_grace=0):
        stuck, ended = await app.dispatch_many([Heavy(1), Heavy(1)])
        await held_by(admin, (1, 1, stuck.id), (1, 1, ended.id))
        # From here on, heartbeats keep the worker alive and go on naming those two jobs.
        await sql(
            app,
            "CREATE FUNCTION queuety.stale() RETURNS trigger LANGUAGE plpgsql "
            "AS $$ BEGIN NEW.locks := OLD.locks; RETURN NEW; END $$",
        )
        await sql(
            app, "CREATE TRIGGER stale BEFORE UPDATE ON queuety.workers FOR EACH ROW EXECUTE FUNCTION queuety.stale()"
        )
        await ended.cancel()
        await reaches(ended, "cancelled")
        await reaches(await Heavy(1).dispatch(), "processing")
        await held_by(admin, (1, 1, stuck.id), (1, 1, None))
        await sql(app, "UPDATE queuety.live SET started_at = now() + interval '1 hour'")
        await held_by(admin, (1, 2, None))


async def test_a_suspended_job_is_named_as_the_holder_of_the_lock_that_it_keeps(app, admin):
    async with app.worker():
        await reaches(ref := await Approval().dispatch(), "waiting")
        await held_by(admin, (None, 1, ref.id))
    assert str((await admin.limit("document")).limit.holders[0]) == f"job {ref.id} (suspended)"


async def test_an_advisory_lock_is_listed_while_its_job_runs(app, admin, journal):
    async with app.worker():
        ref = await Solo().dispatch()
        await held_by(admin, (1, 1, ref.id))
        assert (await admin.limit("solo")).limit.holders[0].job == ref.id
        journal.release()
        await reaches(ref, "completed")
        assert (await admin.limits()).total == 0
