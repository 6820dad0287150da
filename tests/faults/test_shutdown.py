"""Signals to real worker processes."""

import asyncio
import multiprocessing
import signal
import time

import pytest

from queuety_async import Job
from tests.support import counts, eventually, held_until, note, sql

from .jobs import CLEAN, Task, claims_held_up, ended, heartbeats


def sleep_in_child():
    note("child")
    time.sleep(100)


class StopsItsChild(Job, max_attempts=1):
    async def handle(self):
        child = multiprocessing.get_context("fork").Process(target=sleep_in_child)
        child.start()
        await held_until()
        child.terminate()
        await asyncio.to_thread(child.join)
        return child.exitcode


class LeavesAThread(Job):
    async def handle(self):
        note("start")
        await asyncio.to_thread(time.sleep, 100)


async def unspent(app):
    return [tuple(row) for row in await sql(app, "SELECT DISTINCT status, attempts, losses FROM queuety.live")]


async def test_a_job_that_outlasts_many_heartbeats_of_a_stopping_worker_runs_once(app, workers, journal):
    stopping = await workers.start()
    ref = await Task(until="go", lock="row").dispatch()
    await journal.wait("start")
    stopping.terminate()
    await eventually(lambda: "stopping" in stopping.log)
    later = await Task("later").dispatch()
    other = await workers.start()
    await heartbeats(app, stopping, 4)
    journal.release()
    assert await stopping.exited() == 0
    assert [await ended(ref), await ended(later)] == [CLEAN] * 2
    assert [entry["pid"] for entry in journal("start")] == [stopping.pid, other.pid]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_jobs_still_running_after_the_grace_go_back_with_their_locks_free(app, workers, journal, number):
    worker = await workers.start("--shutdown-grace", "0.2")
    refs = [await Task(until="go", lock=lock).dispatch() for lock in ("row", "unique", None)]
    await journal.wait("start", 3)
    worker.send_signal(number)
    assert await worker.exited() == 0
    assert await unspent(app) == [("pending", 0, 0)]
    journal.release()
    await app.worker().drain()
    assert [await ended(ref) for ref in refs] == [CLEAN] * 3


@pytest.mark.parametrize("claim_outlasts_the_worker", [False, True])
async def test_a_claim_under_way_at_shutdown_leaves_nothing_processing(
    app, workers, journal, claim_outlasts_the_worker
):
    worker = await workers.start("--shutdown-grace", "0.1")
    await Task(until="never").dispatch()
    await journal.wait("start")
    async with claims_held_up(app, "late") as claim_begins:
        await app.dispatch_many([Task()] * 5, queue="late")
        backend = await claim_begins()
        worker.terminate()
        await (worker.exited() if claim_outlasts_the_worker else journal.wait("cancelled"))
    assert await worker.exited() == 0

    async def claim_is_over():
        return not await sql(app, "SELECT FROM pg_stat_activity WHERE pid = $1", backend)

    await eventually(claim_is_over)
    assert await unspent(app) == [("pending", 0, 0)]
    assert len(journal("start")) == 1


async def test_a_second_signal_ends_the_grace_and_still_returns_the_jobs(app, workers, journal):
    worker = await workers.start("--shutdown-grace", "600")
    await Task(until="never").dispatch()
    await journal.wait("start")
    worker.terminate()
    await eventually(lambda: "stopping" in worker.log)
    worker.terminate()
    assert await worker.exited() == 0
    assert await unspent(app) == [("pending", 0, 0)]


async def test_jobs_that_will_not_stop_do_not_hold_shutdown_up(app, workers, journal):
    jobs = {
        "stubborn": Task(until="never", style="stubborn"),
        "blocking": Task(until="never", style="blocking"),
        "hurried": Task(until="never", style="blocking"),
        "thread": LeavesAThread(),
    }
    processes = {}
    for queue, job in jobs.items():
        processes[queue] = workers.spawn("-q", queue, "--shutdown-grace", "600" if queue == "hurried" else "0")
        await job.dispatch(queue=queue)
    await journal.wait("start", 4, timeout=60)
    for process in processes.values():
        process.terminate()
    processes["hurried"].send_signal(signal.SIGINT)

    statuses = {queue: await process.exited() for queue, process in processes.items()}
    assert statuses == {"stubborn": 0, "blocking": 1, "hurried": 1, "thread": 0}
    assert "jobs.Task #1 (attempt 1) ignored its cancellation" in processes["stubborn"].log
    assert set(await counts(app)) <= {"pending", "processing"}
    assert await sql(app, "SELECT FROM queuety.jobs WHERE queue = 'stubborn' AND status = 'pending' AND attempts = 0")


async def test_a_process_that_a_job_forks_can_be_terminated(workers, journal):
    await workers.start()
    ref = await StopsItsChild().dispatch()
    await journal.wait("child")
    journal.release()
    assert await ref.result(20) == -signal.SIGTERM
