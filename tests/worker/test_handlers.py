"""What handlers do with task groups, threads and slots of their own."""

import asyncio
import threading
import time

import anyio
import pytest

from queuety_async import Bury, Defer, Gate, Job, Skip, current_job
from queuety_async.middleware import BuryOn, ThrottlesExceptions, Timeout, UniqueJob, WithoutOverlapping
from tests.support import counts, eventually, has_counts, reaches

RAISED = {"defer": lambda: Defer(600), "skip": Skip, "bury": Bury, "fatal": KeyError, "flaky": ConnectionError}


class Grouped(Job, backoff=600):
    """Raises each of these in a task of its own, inside two task groups."""

    raises: tuple[str, ...]

    def middleware(self):
        return [BuryOn(KeyError), ThrottlesExceptions(1, on=ConnectionError)]

    async def handle(self):
        async def fail(name):
            raise RAISED[name]()

        async with anyio.create_task_group(), asyncio.TaskGroup() as group:
            for name in self.raises:
                group.create_task(fail(name))


@pytest.mark.parametrize(
    ("raises", "status", "attempts"),
    [
        (("defer",), "pending", 0),
        (("skip",), "skipped", 1),
        (("bury",), "buried", 1),
        (("fatal",), "buried", 1),
        (("skip", "defer"), "pending", 0),
        (("defer", "flaky"), "pending", 1),
        (("flaky", "fatal", "defer"), "buried", 1),
    ],
)
async def test_a_group_is_judged_by_what_it_holds(app, raises, status, attempts):
    ref = await Grouped(raises).dispatch()
    await app.worker().drain()
    info = await ref.info()
    assert (info.status, info.attempts) == (status, attempts)


@pytest.mark.parametrize(("first", "status"), [("flaky", "waiting"), ("defer", "completed"), ("fatal", "completed")])
async def test_a_throttle_counts_its_own_types_in_a_group(app, first, status):
    await Grouped((first,)).dispatch()
    await app.worker().drain()
    async with app.worker():
        await reaches(await Grouped(()).dispatch(), status)


async def test_a_slot_taken_in_failed_is_released(app):
    class Mourns(Job, max_attempts=1):
        async def handle(self):
            raise ValueError

        async def failed(self, error):
            job, gate = current_job(), Gate("mail", "k", limit=1)
            granted.extend([bool(await job.take(gate)), bool(await job.try_lock(gate))])

    granted = []
    async with app.worker():
        for _ in range(2):
            await reaches(await Mourns().dispatch(), "buried")
    assert granted == [True] * 4


@pytest.mark.parametrize(("limit", "count", "calls"), [(5, True, 5), (1000, 600, 2)])
async def test_each_slot_that_a_handler_takes_is_counted_in_full(app, limit, count, calls):
    class Calls(Job):
        async def handle(self) -> int:
            made = 0
            for _ in range(20):
                if slot := await current_job().take(Gate("api", "k", limit=limit, window=600)):
                    made += 1
                    slot.release(count=count)
            return made

    async with app.worker():
        assert await (await Calls().dispatch()).result(30) == calls


async def test_taking_more_slots_than_a_limit_has_without_releasing_them_is_an_error(app):
    class Hoards(Job, max_attempts=1):
        async def handle(self):
            for _ in range(20):
                made.append(bool(await current_job().take(Gate("api", "k", limit=5, window=600))))

    made, ref = [], await Hoards().dispatch()
    await app.worker().drain()
    assert made == [True] * 5
    assert "would wait for itself" in (await ref.info()).errors[0].message


@pytest.mark.parametrize("lock", ["unique", "overlap", "order"])
@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_a_lock_is_held_until_the_thread_of_a_job_that_timed_out_ends(app, library, lock):
    class Blocks(Job, max_attempts=1):
        def middleware(self):
            locks = {"unique": [UniqueJob(wait=True)], "overlap": [WithoutOverlapping(wait=True)], "order": []}
            return [Timeout(0.2), *locks[lock]]

        async def handle(self):
            await (asyncio.to_thread if library == "asyncio" else anyio.to_thread.run_sync)(block)

    def block():
        entered.append(time.monotonic())
        may_end.wait(30)

    entered, may_end, options = (
        [],
        threading.Event(),
        {"in_order": "k", "block_on_burial": False} if lock == "order" else {},
    )
    async with app.worker():
        await Blocks().dispatch(**options)
        await eventually(lambda: entered)
        await Blocks().dispatch(**options)
        await asyncio.sleep(0.5)
        threads, statuses = len(entered), await counts(app)
        may_end.set()
        await has_counts(app, buried=1, completed=1)
    assert (threads, statuses["processing"] >= 1, "buried" in statuses) == (1, True, False)
