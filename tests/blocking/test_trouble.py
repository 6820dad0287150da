"""Blocking calls when their database, their event loop or their thread is disturbed."""

import asyncio
import signal
import threading
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_async import ConfigurationError, Job, LockExpired, Queuety, current_job
from queuety_async.middleware import ConcurrencyLimited
from tests.support import WorkerProcess, eventually, has_counts


class Never(Job):
    async def handle(self): ...


class ReportsFromThread(Job):
    async def handle(self):
        await to_thread(lambda: current_job().progress(1, 1, "from a thread"))
        await asyncio.Event().wait()


async def test_a_block_that_lost_its_lock_is_told_as_it_ends(proxy):
    held, leave = threading.Event(), threading.Event()

    def hold():
        with app.acquire(ConcurrencyLimited(1, key="erp")):
            held.set()
            leave.wait(60)

    async with Queuety(proxy.dsn) as app:
        block = asyncio.create_task(to_thread(hold))
        await eventually(held.is_set)
        proxy.stall()
        await eventually(lambda: all(permit._doubt.expired() for permit in app.callers.lock_holders))
        proxy.resume()
        assert not block.done()
        leave.set()
        with pytest.raises(LockExpired):
            await block


def test_a_thread_that_waits_is_told_when_the_apps_loop_ends(lazy_app):
    async def serve(pool):
        waiting = asyncio.Event()

        async def wait_for_ever():
            waiting.set()
            await asyncio.Event().wait()

        async with lazy_app:
            call = pool.submit(lazy_app.call_sync, wait_for_ever)
            await waiting.wait()
        return call

    with ThreadPoolExecutor() as pool, pytest.raises(ConfigurationError, match="has ended"):
        asyncio.run(serve(pool)).result(30)
    assert lazy_app.dispatch_sync(Never()).created


def test_ctrl_c_ends_a_wait_and_cancels_its_work(lazy_app):
    cancelled = threading.Event()

    async def wait_for_ever():
        try:
            await asyncio.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            lazy_app.call_sync(wait_for_ever)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert cancelled.wait(30)


async def test_current_job_works_in_a_thread_that_an_async_handler_starts(app):
    async with app.worker(shutdown_grace=0):
        ref = await ReportsFromThread().dispatch()

        async def progress():
            return (await ref.info()).progress

        assert (await eventually(progress)).message == "from a thread"


async def test_a_worker_with_only_blocking_jobs_claims_what_it_has_threads_for_and_gives_stuck_ones_back(app, tmp_path):
    (tmp_path / "jobs.py").write_text(
        "import time\nfrom queuety_async import Job\n"
        f"class Stuck(Job, name={Never.__job__.name!r}):\n    def handle(self): time.sleep(600)\n"
    )
    await app.dispatch_many([Never()] * 10)
    options = ["--threads", "3", "--shutdown-grace", "0", "--dsn", app.dsn, "--schema", app.schema]
    worker = WorkerProcess(options, tmp_path / "log", cwd=tmp_path)
    try:
        await has_counts(app, 60, processing=3, pending=7)
        worker.terminate()
        assert await worker.exited() == 0
        await has_counts(app, pending=10)
    finally:
        worker.kill()
