"""A `def handle` runs in a thread, and keeps what it holds until that thread ends."""

import asyncio
import functools
import multiprocessing
import threading
import time

import psycopg
import pytest

from queuety_async import Job, LimitTimeout, acquire, current_job, steps
from queuety_async.middleware import ConcurrencyLimited, RateLimited, Timeout, WithoutOverlapping
from tests.support import counts, eventually, has_counts, note, reaches

GUARDS = {
    "lock": lambda: WithoutOverlapping("erp", wait=True),
    "slot": lambda: ConcurrencyLimited(1, key="erp"),
}


@pytest.fixture
def go(app):
    app.state.go = threading.Event()
    yield app.state.go
    app.state.go.set()


class Blocks(Job, max_attempts=1):
    guard: str = ""
    timeout: float = 60

    def middleware(self):
        return [*([GUARDS[self.guard]()] if self.guard else []), Timeout(self.timeout)]

    def handle(self) -> str:
        note("start")
        assert current_job().app.state.go.wait(60)
        note("end")
        return threading.current_thread().name

    def failed(self, error):
        note("failed", error=type(error).__name__, thread=threading.current_thread().name, id=current_job().id)


class Does(Job, max_attempts=1):
    what: str

    def middleware(self):
        return [RateLimited(100, 60, key="tokens", cost=90)] if self.what == "settle" else []

    def handle(self):
        return getattr(self, f"_{self.what}")(current_job())

    def _nothing(self, job):
        return "done"

    def _progress(self, job):
        job.progress(1, 2, "half")
        job.app.state.go.wait(60)

    def _settle(self, job):
        job.settle("tokens", 1)

    def _dispatch(self, job):
        return Does("nothing").dispatch_sync().result_sync(30)

    def _complete(self, job):
        with psycopg.connect(job.app.dsn) as connection:
            job.complete_sync(connection, "in the transaction")

    def _forgets_sync(self, job):
        job.complete(None)

    def _exit(self, job):
        raise SystemExit(3)

    def _stop_iteration(self, job):
        next(iter(()))

    def _wait(self, job):
        Does("nothing").dispatch_sync(delay=3600).result_sync()

    def _poll(self, job):
        while True:
            job.check_cancelled()
            time.sleep(0.01)

    def _acquire(self, job):
        with acquire(ConcurrencyLimited(1, key="erp")):
            note("start")
            job.app.state.go.wait(60)

    def _steps(self, job):
        first = job.app.call_sync(steps.run, "first", note, "step")
        return [first, job.app.call_sync(steps.wait_for, "approved")]

    def _fork(self, job):
        child = multiprocessing.get_context("fork").Process(target=job.app.dispatch_sync, args=[Does("nothing")])
        child.start()
        child.join(30)
        return child.exitcode


def plain_decorator(function):
    return functools.wraps(function)(lambda self: function(self))


class Decorated(Job):
    @plain_decorator
    async def handle(self):
        return "awaited"


async def test_threads_are_bounded_and_waiting_for_one_is_not_timed_and_holds_up_no_async_job(app, go, journal):
    class Quick(Job):
        async def handle(self): ...

    running = await app.dispatch_many([Blocks(), Blocks()])
    async with app.worker(threads=2):
        await journal.wait("start", 2)
        waiting = await Blocks(timeout=1).dispatch()
        await reaches(waiting, "processing")
        await (await Quick().dispatch()).result(30)
        await asyncio.sleep(1.1)
        go.set()
        assert all([(await ref.result(30)).startswith("queuety-job") for ref in [*running, waiting]])
    assert journal.most_at_once() == 2


@pytest.mark.parametrize("guard", GUARDS)
async def test_what_a_timed_out_job_holds_is_kept_until_its_thread_ends(app, go, journal, caplog, guard):
    late = await Blocks(guard, timeout=0.05).dispatch()
    async with app.worker():
        await journal.wait("start")
        following = await Blocks(guard).dispatch()
        await eventually(lambda: "overran" in caplog.text)
        await reaches(following, "waiting")
        assert len(journal("start")) == 1
        go.set()
        await following.result(30)
        await reaches(late, "buried")
    (failed,) = journal("failed", error="JobTimeout", id=late.id)
    assert failed["thread"].startswith("queuety-job") and journal.most_at_once() == 1


async def test_the_thread_reports_progress_settles_dispatches_and_completes(app, go):
    async with app.worker():
        ref = await Does("progress").dispatch()

        async def progress():
            return (await ref.info()).progress

        assert (await eventually(progress)).message == "half"
        go.set()
        for ref in await app.dispatch_many([Does("settle")] * 3):
            await ref.result(30)
        assert await (await Does("dispatch").dispatch()).result(30) == "done"
        assert await (await Does("complete").dispatch()).result(30) == "in the transaction"
        assert await (await Decorated().dispatch()).result(30) == "awaited"


@pytest.mark.parametrize(
    ("what", "error"),
    [
        ("forgets_sync", "call complete_sync()"),
        ("exit", "SystemExit: 3"),
        ("stop_iteration", "StopIteration"),
        ("wait", "JobTimeout"),
        ("poll", "JobTimeout"),
    ],
)
async def test_an_error_or_a_timeout_in_the_thread_fails_only_its_job(app, what, error):
    async with app.worker(job_timeout=1):
        info = await reaches(await Does(what).dispatch(), "buried")
    assert error in str(info.errors[0])


async def test_a_block_keeps_what_it_acquired_when_its_job_is_cancelled(app, go, journal, caplog):
    async with app.worker():
        ref = await Does("acquire").dispatch()
        await journal.wait("start")
        await ref.cancel()
        await eventually(lambda: "overran" in caplog.text)
        with pytest.raises(LimitTimeout):
            async with acquire(ConcurrencyLimited(1, key="erp"), timeout=0.1):
                pass
        go.set()
        await has_counts(app, cancelled=1)
        async with acquire(ConcurrencyLimited(1, key="erp"), timeout=30):
            pass


async def test_a_blocking_handler_is_suspended_and_resumed_by_its_steps(app, journal):
    async with app.worker():
        ref = await Does("steps").dispatch()
        await reaches(ref, "waiting")
        await ref.signal("approved", True)
        assert await ref.result(30) == [None, True]
    assert len(journal("step")) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_a_process_that_a_job_forks_dispatches_on_connections_of_its_own(app):
    ref = await Does("fork").dispatch()
    await app.worker().drain()
    assert await ref.result() == 0
    assert await counts(app) == {"completed": 2}
