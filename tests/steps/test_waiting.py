import asyncio
from contextlib import suppress

import pytest

from queuety_async import Job, JobFinished, JobNotFound, NoResult, Queuety, current_job, steps

from ..support import eventually, has_counts, reaches, sql

events = []


@pytest.fixture(autouse=True)
def _forget_events():
    events.clear()


class Approval(Job):
    timeout: float | None = None

    async def handle(self):
        try:
            answer = await steps.wait_for("approved", self.timeout)
        except TimeoutError:
            answer = "timed out"
        events.append((current_job().id, answer))
        await steps.sleep("replay", 0.05)
        return answer


async def test_a_suspended_job_waits_with_a_reason_and_spends_no_attempt(app):
    async with app.worker():
        info = await reaches(ref := await Approval().dispatch(), "waiting")
        assert (info.reason, info.attempts, info.worker) == ("waits for the signal 'approved'", 0, None)
        assert await ref.signal("approved", {"by": "Ann"})
        assert await ref.result(30) == {"by": "Ann"}
    with pytest.raises(JobFinished, match="ended as completed"):
        await ref.signal("approved")
    with pytest.raises(JobNotFound):
        await app.job(999).signal("approved")


async def test_an_early_signal_is_kept_and_the_first_wins(app):
    ref = await Approval(0).dispatch()
    assert [await ref.signal("approved", n) for n in (1, 2)] == [True, False]
    async with app.worker():
        assert await ref.result(30) == 1


async def test_a_signal_in_a_transaction_counts_once_that_commits_and_blocks_nothing(app, connection):
    async with app.worker():
        ref = await Approval().dispatch(delay=0.2)
        async with connection.transaction():
            await ref.signal("approved", "yes", connection)
            await reaches(ref, "waiting")
        assert await ref.result(30) == "yes"


async def test_a_signal_that_races_its_timeout_gives_one_answer_on_every_replay(app):
    async def signal(ref, delay):
        await asyncio.sleep(delay)
        with suppress(JobFinished):
            await ref.signal("approved", "yes")

    async with app.worker(), app.worker():
        refs = await app.dispatch_many(Approval(0.2) for _ in range(100))
        await asyncio.gather(*(signal(ref, n / 200) for n, ref in enumerate(refs)))
        results = {ref.id: await ref.result(30) for ref in refs}
    assert set(events) == set(results.items())


async def test_no_signal_is_lost_as_its_job_suspends(app):
    async def approve(n):
        ref = await Approval().dispatch()
        await asyncio.sleep(n % 20 / 2000)
        await ref.signal("approved", n)
        return await ref.result(30)

    async with app.worker(), app.worker():
        for _ in range(5):
            assert await asyncio.gather(*map(approve, range(40))) == list(range(40))


class Swallower(Job):
    async def handle(self):
        with suppress(BaseException):
            return await steps.wait_for("go")
        with suppress(BaseException):
            await steps.run("next", events.append, "ran")
        return "swallowed"


async def test_a_suspension_cannot_be_swallowed(app):
    async with app.worker():
        await reaches(ref := await Swallower().dispatch(), "waiting")
        await ref.signal("go", "signalled")
        assert (await ref.result(30), events) == ("signalled", [])


class SideBySide(Job):
    async def handle(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(steps.wait_for("go"))
            group.create_task(self.branch())

    async def branch(self):
        for name in "one", "two":
            await steps.run(name, self.slowly, name)

    async def slowly(self, name):
        await asyncio.sleep(0.1)
        events.append(name)


async def test_steps_in_flight_are_stored_before_the_job_suspends(app):
    async with app.worker():
        info = await reaches(ref := await SideBySide().dispatch(), "waiting")
        assert {step.name: step.status for step in info.steps} == {"go": "waiting", "one": "done", "two": "done"}
        await ref.signal("go")
        await ref.result(30)
    assert events == ["one", "two"]


class Either(Job):
    async def handle(self):
        tasks = [asyncio.create_task(steps.wait_for(name)) for name in ("yes", "no")]
        (done,), (other,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        await asyncio.sleep(0.05)
        return done.result()


async def test_a_handler_may_wait_for_the_first_of_two_signals(app):
    async with app.worker():
        await reaches(ref := await Either().dispatch(), "waiting")
        await ref.signal("no", "refused")
        assert await ref.result(30) == "refused"


class Square(Job, max_attempts=1):
    n: int

    async def handle(self) -> tuple[int, str]:
        if self.n < 0 and not events:
            raise ValueError("negative")
        return self.n**2, current_job().tenant


class Parent(Job, max_attempts=1):
    numbers: list[int]
    waits: bool = False

    async def handle(self) -> list[tuple[int, str]]:
        squares = await steps.gather("squares", map(Square, self.numbers))
        if self.waits:
            await steps.wait_for("go")
        return squares


async def test_children_inherit_the_tenant_and_their_results_come_in_order(app):
    async with app.worker():
        ref = await Parent([3, 1, 2]).dispatch(tenant="acme")
        assert await ref.result(30) == [(9, "acme"), (1, "acme"), (4, "acme")]
        assert await (await Parent([]).dispatch()).result(30) == []
    (step,) = (await ref.info()).steps
    assert (len(step.children), step.children_ended) == (3, 3)
    assert (await app.job(step.children[0]).info()).parent == ref.id


async def test_a_thousand_parents_finish_on_a_worker_with_two_slots(app):
    await app.dispatch_many(Parent([1, 2]) for _ in range(1000))
    async with app.worker(concurrency=2):
        await has_counts(app, timeout=110, completed=3000)


async def test_the_last_child_is_never_missed_between_workers(app):
    async with app.worker(concurrency=5), app.worker(concurrency=5), app.worker(concurrency=5):
        await app.dispatch_many(Parent(list(range(12))) for _ in range(40))
        await has_counts(app, completed=40 * 13)


async def test_a_buried_child_fails_its_parent_and_both_can_be_retried(app, admin):
    async with app.worker():
        ref = await Parent([1, -2]).dispatch()
        with pytest.raises(NoResult, match=r"Square\) was buried.*negative"):
            await ref.result(30)
    events.append("mended")
    await admin.retry([ref.id, (await ref.info()).steps[0].children[1]])
    async with app.worker():
        assert await ref.result(30) == [(1, ""), (4, "")]
    await has_counts(app, completed=3)


class Ancestor(Job):
    depth: int

    async def handle(self):
        await (steps.call("child", Ancestor(self.depth - 1)) if self.depth else steps.wait_for("never"))


async def test_descendants_are_cancelled_with_their_parent(app):
    async with app.worker():
        ref = await Ancestor(2).dispatch()
        await has_counts(app, waiting=3)
        await ref.cancel()
        await has_counts(app, cancelled=3)


class Committing(Job):
    async def handle(self):
        connection = current_job().app.state.connection
        async with connection.transaction():
            await current_job().complete(connection, "committed")


class Calling(Job):
    async def handle(self):
        return await steps.call("child", Committing())


async def test_a_child_may_complete_in_its_own_transaction(app, connection):
    app.state.connection = connection
    async with app.worker():
        assert await (await Calling().dispatch()).result(30) == "committed"


async def test_results_outlast_pruned_children_and_all_goes_with_the_parent(dsn, schema):
    async def is_empty(app):
        return not any([await sql(app, f"TABLE queuety.{table}") for table in ("steps", "signals", "children")])

    async with Queuety(dsn, schema=schema, retention=0.5) as app, app.worker():
        app.observers.append(lambda run, outcome, seconds: events.append(outcome.result))
        ref = await Parent([2, 3], waits=True).dispatch()
        await eventually(lambda: len(events) == 4)
        await has_counts(app, waiting=1)
        await ref.signal("go")
        await eventually(lambda: '[[4,""],[9,""]]' in events)
        await eventually(lambda: is_empty(app))


async def test_a_cancelled_parent_that_is_retried_brings_its_children_back(app, admin):
    async with app.worker():
        ref = await Ancestor(2).dispatch()
        await has_counts(app, waiting=3)
        await ref.cancel()
        await has_counts(app, cancelled=3)
        await admin.retry([ref.id])
        await app.job(ref.id + 2).signal("never")
        await has_counts(app, completed=3)


class Blocking(Job):
    def handle(self):
        call = current_job().app.call_sync
        call(steps.run, "once", events.append, "once")
        return call(steps.wait_for, "go")


async def test_a_blocking_handler_may_use_steps(app):
    async with app.worker():
        await reaches(ref := await Blocking().dispatch(), "waiting")
        await ref.signal("go", 5)
        assert (await ref.result(30), events) == (5, ["once"])
