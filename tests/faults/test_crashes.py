"""Workers that are killed, frozen or robbed of their session."""

import asyncio
import os
import signal
import time

import pytest

from queuety_async import Job, current_job
from tests.support import eventually, has_counts, held_until, note, reaches, sql

from .jobs import CLEAN, Task, claims_held_up, ended, heartbeats, session_pid


class FailsWhereItBegan(Job, max_attempts=1):
    doomed_pid: int

    async def handle(self):
        note("start", tag="fenced")
        if os.getpid() == self.doomed_pid:
            try:
                await held_until("never")
            finally:
                raise RuntimeError("a stale run")
        return "the rescuer's"


class Killer(Job):
    async def handle(self):
        note("start", tag="killer")
        await asyncio.sleep(0.05)
        os._exit(1)

    async def failed(self, error):
        note("failed", type=type(error).__name__)


class Forks(Task):
    async def handle(self):
        if not current_job().losses:
            if (child := os.fork()) == 0:
                time.sleep(100)
                os._exit(0)
            note("forked", child=child)
        return await super().handle()


async def test_a_child_that_outlives_its_killed_worker_does_not_keep_the_session_alive(app, workers, journal):
    victim = await workers.start()
    ref = await Forks(until="go", lock="unique").dispatch()
    (forked,) = await journal.wait("forked")
    try:
        victim.kill()
        await victim.exited()

        async def session_is_gone():
            return await session_pid(app, victim) is None

        await eventually(session_is_gone)
        journal.release()
        await workers.start()
        assert await ended(ref) == CLEAN
    finally:
        os.kill(forked["child"], signal.SIGKILL)


@pytest.mark.parametrize("lock", ["row", "unique"])
async def test_a_rescued_job_that_finds_its_lock_held_waits_for_it(app, journal, lock):
    async with app.worker(["other"]):
        await Task(until="go", lock=lock).dispatch(queue="other")
        await journal.wait("start")
        rescued = await Task(lock=lock).dispatch()
        await sql(app, "UPDATE queuety.live SET losses = 1 WHERE id = $1", rescued.id)
        async with app.worker():
            await reaches(rescued, "waiting")
            journal.release()
            assert await ended(rescued) == CLEAN


async def test_a_killed_workers_jobs_run_again_and_are_not_skipped_for_its_locks(workers, journal):
    victim = await workers.start()
    refs = [await Task(lock or "", "go", lock=lock).dispatch() for lock in ("row", "unique", None)]
    await journal.wait("start", 3)
    rescuer = await workers.start()
    victim.kill()
    killed_at = time.monotonic()
    again = await journal.wait("start", 3, pid=rescuer.pid)
    print(f"rescued after {again[-1]['at'] - killed_at:.2f} s")
    assert again[-1]["at"] - killed_at < 20, "it was taken for silent, not for dead"
    journal.release()
    assert [await ended(ref) for ref in refs] == [CLEAN] * 3


async def test_a_frozen_worker_loses_its_jobs_and_locks_and_a_blocked_one_keeps_them(connection, app, workers, journal):
    frozen = await workers.start("-q", "default", "-q", "big")
    blocked = await workers.start("-q", "blocked")
    kept = []
    for lock, style in ("row", "polite"), ("unique", "blocking"):
        kept.append(await Task("kept", "go", style, lock, key="other").dispatch(queue="blocked"))
        await journal.wait("start", len(kept))

    refs = [await Task(lock, "go", lock=lock).dispatch() for lock in ("row", "unique")]
    fenced = await FailsWhereItBegan(frozen.pid).dispatch()
    await journal.wait("start", 5)
    async with claims_held_up(app, "big") as claim_begins:
        # More than the socket takes, so the answer to the claim cannot be sent. A payload is in that answer
        # if it is in its job's row, where the first release stored them all.
        async with connection.transaction():
            refs += await app.dispatch_many(
                [Task("big", ballast="x" * 2_000_000)] * 4, queue="big", connection=connection
            )
            into_rows = "UPDATE queuety.live SET payload = queuety.payload_of(id, payload) WHERE queue = 'big'"
            await connection.execute(app.db.sql.expand(into_rows))
        backend = await claim_begins()
        frozen.send_signal(signal.SIGSTOP)
        frozen_at = time.monotonic()
    stuck = "SELECT FROM pg_stat_activity WHERE pid = $1 AND wait_event = 'ClientWrite'"
    await eventually(lambda: sql(app, stuck, backend))

    rescuer = await workers.start()
    again = await journal.wait("start", 7, timeout=60, pid=rescuer.pid)
    print(f"rescued after {again[-1]['at'] - frozen_at:.2f} s")
    assert again[0]["at"] - frozen_at > 28
    assert await fenced.result(30) == "the rescuer's"

    frozen.send_signal(signal.SIGCONT)
    await journal.wait("cancelled", 2, pid=frozen.pid)
    await eventually(lambda: frozen.log.count("was not recorded") >= 3)
    for lock in "row", "unique":
        assert (await ended(await Task(lock=lock).dispatch()))[0] == "skipped", "the rescuer's lock was released"
    journal.release()
    assert [await ended(ref) for ref in (fenced, *refs, *kept)] == [CLEAN] * 9
    assert [entry["pid"] for entry in journal("start", tag="kept")] == [blocked.pid] * 2

    rescuer.terminate()
    await rescuer.exited()
    await Task("afterwards").dispatch()
    await journal.wait("end", tag="afterwards", pid=frozen.pid)


async def test_a_holder_stopped_past_its_expiry_cannot_free_its_successors_lock(app, workers, journal):
    first, _ = await workers.start("-q", "a"), await workers.start("-q", "b")
    a = await Task("a", "never", lock="row", release_after=1).dispatch(queue="a")
    await journal.wait("start", tag="a")
    first.send_signal(signal.SIGSTOP)
    await eventually(lambda: sql(app, "SELECT FROM queuety.workers WHERE seen_at < now() - interval '3.1 s'"))
    b = await Task("b", "go", lock="row").dispatch(queue="b")
    await journal.wait("start", tag="b")
    first.send_signal(signal.SIGCONT)
    assert await ended(a) == ("buried", 1, ["LockExpired"])

    for queue in "a", "b":
        c = await Task("c", lock="row").dispatch(queue=queue)
        await eventually(lambda c=c: sql(app, "SELECT FROM queuety.jobs WHERE id = $1 AND reason ~ 'Overlap'", c.id))
    assert not journal("start", tag="c")
    journal.release()
    assert await ended(b) == CLEAN


@pytest.mark.parametrize("ends", ["by itself", "by the audit"])
async def test_a_worker_goes_on_when_a_running_row_is_deleted(app, journal, ends):
    async with app.worker(concurrency=1):
        await Task("deleted", "go").dispatch()
        await journal.wait("start")
        await sql(app, "DELETE FROM queuety.live")
        if ends == "by itself":
            journal.release()
        assert await ended(await Task().dispatch()) == CLEAN
    await has_counts(app, completed=1)


async def test_losing_the_session_cancels_advisory_lock_holders_and_no_others(app, workers, journal):
    worker = await workers.start()
    refs = [await Task(tag, "go", lock=lock).dispatch() for tag, lock in (("holder", "unique"), ("plain", None))]
    await journal.wait("start", 2)
    await sql(app, "SELECT pg_terminate_backend($1)", await session_pid(app, worker))
    await journal.wait("start", 2, tag="holder")
    journal.release()
    assert [await ended(ref) for ref in refs] == [CLEAN] * 2
    assert [entry["event"] for entry in journal(tag="holder")] == ["start", "cancelled", "end", "start", "end"]
    assert [entry["event"] for entry in journal(tag="plain")] == ["start", "end"]


async def test_a_job_dispatched_while_nobody_listens_starts_after_reconnection(app, workers, journal):
    worker = await workers.start()
    listener = await session_pid(app, worker)
    worker.send_signal(signal.SIGSTOP)
    await sql(app, "SELECT pg_terminate_backend($1, 10000)", listener)
    ref = await Task().dispatch()
    worker.send_signal(signal.SIGCONT)
    assert await ended(ref) == CLEAN
    assert await session_pid(app, worker) not in (None, listener)


async def test_a_job_that_kills_its_workers_is_buried_and_its_neighbours_are_not(app, workers, journal):
    killer, *neighbours = await app.dispatch_many([Killer(), *[Task("healthy", "go")] * 5])
    worker = workers.spawn()
    async with asyncio.timeout(110):
        while not (await killer.info()).status.is_final:
            if len(journal("start", tag="killer")) >= 2:
                journal.release()
            if worker.poll() is not None:
                worker = workers.spawn()
            await asyncio.sleep(0.05)
    info = await reaches(killer, "buried")
    assert "worker lost 5 times" in info.reason
    assert len(journal("start", tag="killer")) == 5
    assert [entry["type"] for entry in journal("failed")] == ["WorkerLost"]
    assert [await ended(ref) for ref in neighbours] == [CLEAN] * 5


async def test_a_job_that_blocks_the_loop_is_named_and_keeps_its_lock_past_expiry(app, workers, journal):
    blocked, _ = await workers.start("-q", "a"), await workers.start("-q", "b")
    await Task("blocker", "go", "blocking", lock="row", release_after=0.5).dispatch(queue="a")
    await journal.wait("start", tag="blocker")
    await heartbeats(app, blocked, 3)
    rival = await Task("rival", lock="row").dispatch(queue="b")
    await eventually(lambda: sql(app, "SELECT FROM queuety.jobs WHERE id = $1 AND reason ~ 'Overlap'", rival.id))
    assert not journal("start", tag="rival")
    assert "jobs.Task #1 (attempt 1) is blocking the event loop" in blocked.log
    journal.release()
    await eventually(lambda: "overran its limit" in blocked.log)
    assert len(journal("start", tag="blocker")) == 1
