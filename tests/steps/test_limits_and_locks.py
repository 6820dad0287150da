import asyncio
from time import monotonic

import pytest

from queuety_async import Job, NoResult, SlowDown, acquire, current_job, steps
from queuety_async.middleware import ConcurrencyLimited, HonoursRetryAfter, RateLimited, UniqueJob, WithoutOverlapping

from ..support import eventually, has_counts, reaches, sql

events = []


@pytest.fixture(autouse=True)
def _forget_events():
    events.clear()


async def record(*event):
    events.append(event)


async def record_time():
    events.append(monotonic())


class Import(Job):
    pages: int
    per_window: int
    window: float
    limits_the_job: bool = False

    def middleware(self):
        return [RateLimited(self.per_window, self.window, "crm")] * self.limits_the_job

    async def handle(self):
        current_job().app.state.runs = getattr(current_job().app.state, "runs", 0) + 1
        for page in range(self.pages):
            await steps.run(f"page {page}", record_time, middleware=[RateLimited(self.per_window, self.window, "crm")])


async def test_a_limit_counts_each_step_and_the_job_resumes_where_it_stopped(app):
    async with app.worker():
        refs = await app.dispatch_many([Import(6, 3, 0.2)] * 2)
        await has_counts(app, completed=2)
    assert len(events) == 12
    assert min(later - earlier for earlier, later in zip(events, events[3:], strict=False)) >= 0.19
    assert [(await ref.info()).deferrals for ref in refs] == [0, 0]


async def test_a_job_waits_at_a_limit_and_holds_no_slot(app):
    async with app.worker(concurrency=1):
        info = await reaches(await Import(3, 2, 3600).dispatch(), "waiting")
    assert (info.reason, len(info.steps)) == ("RateLimited 'crm': 2 per 3600 s", 2)


class LongImport(Import):
    async def handle(self):
        await asyncio.gather(*(steps.run(f"earlier {n}", asyncio.sleep, 0) for n in range(4000)))
        await super().handle()


async def test_a_long_job_takes_short_waits_in_place(app):
    async with app.worker():
        await (await LongImport(12, 2, 0.2).dispatch()).result(100)
    assert (len(events), app.state.runs) == (12, 1)
    assert min(later - earlier for earlier, later in zip(events, events[2:], strict=False)) >= 0.19


async def test_a_limit_on_both_the_job_and_its_step_lets_it_finish(app):
    async with app.worker():
        await (await Import(2, 1, 0.1, limits_the_job=True).dispatch()).result(30)
    assert len(events) == 2


class Settling(Job):
    async def handle(self):
        for n in range(3):
            await steps.run(f"call {n}", self.call, middleware=[RateLimited(100, 3600, "tokens", cost=80)])

    async def call(self):
        current_job().settle("tokens", 5)
        current_job().progress(1)


async def test_a_step_settles_its_own_cost(app):
    async with app.worker():
        await (await Settling().dispatch()).result(30)
    await eventually(lambda: sql(app, "SELECT FROM queuety.gates WHERE used = 15"))


class Slowed(Job, max_attempts=1):
    async def handle(self):
        await steps.run("first", record, "first")
        try:
            await steps.run("second", self.call, middleware=[HonoursRetryAfter("api")])
        except Exception:
            events.append("caught")

    async def call(self):
        events.append("call")
        if events.count("call") == 1:
            raise SlowDown(0.1)


async def test_a_request_to_slow_down_suspends_the_job(app):
    async with app.worker():
        await (await Slowed().dispatch()).result(30)
    assert events == [("first",), "call", "call"]


class Fanning(Job):
    async def handle(self):
        await asyncio.gather(
            *(steps.run(f"{n}", self.call, middleware=[ConcurrencyLimited(3, "api")]) for n in range(60))
        )

    async def call(self):
        events.append(1)
        await asyncio.sleep(0.002)
        events.append(-1)


async def test_steps_side_by_side_keep_to_a_limit_on_concurrency(app):
    async with app.worker():
        await app.dispatch_many([Fanning()] * 2)
        await has_counts(app, completed=2)
    assert len(events) == 240
    assert max(sum(events[:n]) for n in range(240)) <= 3


LOCKS = {
    "row": WithoutOverlapping("k"),
    "waiting row": WithoutOverlapping("k", wait=True),
    "advisory": UniqueJob("k"),
    "waiting advisory": UniqueJob("k", wait=True),
}


class Contending(Job):
    lock: str

    async def handle(self):
        calls = [steps.run(f"{n}", self.call, middleware=[LOCKS[self.lock]]) for n in range(4)]
        await asyncio.gather(*calls, self.late_branch())

    async def late_branch(self):
        await steps.run("pause", asyncio.sleep, 0.05)
        await asyncio.gather(
            steps.run("late", self.call, middleware=[LOCKS[self.lock]]), steps.call("child", Locked("child", self.lock))
        )

    async def call(self):
        events.append(1)
        await asyncio.sleep(0.2)
        events.append(-1)


@pytest.mark.parametrize("lock", ["waiting row", "waiting advisory"])
async def test_a_lock_of_one_step_excludes_its_siblings_and_is_not_the_jobs(app, lock):
    async with app.worker():
        await (await Contending(lock).dispatch()).result(60)
    assert [event for event in events if event in (1, -1)] == [1, -1] * 5


class Locked(Job):
    label: str
    lock: str = ""

    def middleware(self):
        return [LOCKS[self.lock]] if self.lock in LOCKS else []

    async def handle(self):
        if self.lock != "acquired":
            return await self.work()
        async with acquire(LOCKS["row"]):
            await self.work()

    async def work(self):
        await steps.run("begin", record, self.label, "begin")
        if self.label == "first":
            await steps.wait_for("go")
            for n in range(2):
                await steps.run(f"limited {n}", asyncio.sleep, 0, middleware=[RateLimited(1, 0.1), LOCKS["row"]])
        await steps.run("end", record, self.label, "end")


IN_TURN = [("first", "begin"), ("first", "end"), ("second", "begin"), ("second", "end")]


@pytest.mark.parametrize("lock", [*LOCKS, "acquired", "in_order"])
async def test_a_suspended_job_keeps_its_lock_or_its_turn(app, lock):
    options = {"in_order": "k"} if lock == "in_order" else {}
    async with app.worker():
        await reaches(first := await Locked("first", lock).dispatch(**options), "waiting")
    async with app.worker():
        await Locked("second", lock).dispatch(**options)
        await eventually(
            lambda: sql(app, "SELECT FROM queuety.lines UNION SELECT FROM queuety.live WHERE place = 'order'")
        )
        await first.signal("go")
        await has_counts(app, completed=2)
    assert events == IN_TURN


async def test_a_cancelled_job_gives_up_the_lock_that_it_kept(app):
    async with app.worker():
        await reaches(first := await Locked("first", "row").dispatch(), "waiting")
        await reaches(second := await Locked("second", "row").dispatch(), "waiting")
        await first.cancel()
        await second.result(30)


async def test_a_half_done_job_does_not_expire(app):
    async with app.worker():
        info = await reaches(ref := await Locked("first").dispatch(expires=60), "waiting")
        await ref.signal("go")
        await ref.result(30)
    assert info.expires_at is None


async def test_a_debounced_dispatch_follows_a_half_done_twin(app):
    async with app.worker():
        await reaches(first := await Locked("first").dispatch(unique="k", debounce=0.01), "waiting")
        await eventually(lambda: sql(app, "SELECT FROM queuety.live WHERE place = 'steps'"))
        assert (await Locked("second").dispatch(unique="k", debounce=0.01)).created
        await first.signal("go")
        await has_counts(app, completed=2)
    assert events == IN_TURN


class HalfDone(Job, backoff=3600):
    lock: str

    def middleware(self):
        return [LOCKS[self.lock]]

    async def handle(self):
        await steps.run("half", record, "half")
        if current_job().attempt == 1:
            raise OSError("once")


@pytest.mark.parametrize("lock", ["row", "advisory"])
async def test_a_half_done_job_waits_for_a_lock_that_skips_others(app, lock):
    async with app.worker():
        ref = await HalfDone(lock).dispatch()
        await eventually(lambda: sql(app, "SELECT FROM queuety.live WHERE errors IS NOT NULL"))
        async with acquire(LOCKS[lock]):
            await sql(app, "UPDATE queuety.live SET run_at = now()")
            await reaches(ref, "waiting")
        await ref.result(30)


class Deadlocking(Job, max_attempts=1, in_order="{key}"):
    key: str
    child_key: str

    def middleware(self):
        return [WithoutOverlapping("family")] * (self.key != "same")

    async def handle(self):
        await steps.call("child", Deadlocking(self.child_key, ""))


@pytest.mark.parametrize(
    ("keys", "message"), [(("same", "same"), "in_order key of its parent"), ("ab", "needs a lock")]
)
async def test_a_child_that_would_wait_for_its_parent_is_refused(app, keys, message):
    async with app.worker():
        with pytest.raises(NoResult, match=message):
            await (await Deadlocking(*keys).dispatch()).result(30)
