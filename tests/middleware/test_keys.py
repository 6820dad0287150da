"""Equal keys exclude, and no others do."""

import asyncio

import pytest

from queuety_async import Job, Queuety, current_job
from queuety_async.middleware import UniqueJob, WithoutOverlapping
from tests.support import has_counts, held_until, note, sql

LOCKS = {"advisory": UniqueJob, "row": WithoutOverlapping}


class Holds(Job):
    lock: str
    key: list[int]  # code points, since a key may have what a payload may not

    def middleware(self):
        return [LOCKS[self.lock]("".join(map(chr, self.key)))]

    async def handle(self):
        note("start", id=current_job().id)
        await held_until()


def holds(lock, key):
    return Holds(lock, list(map(ord, key)))


def keys_that_collide_in_32_bits(lock):
    seen = {}
    for n in range(1_000_000):
        if (other := seen.setdefault(LOCKS[lock](str(n)).gate(None).id & 0xFFFFFFFF, n)) != n:
            return [str(other), str(n)]


@pytest.mark.parametrize("lock", LOCKS)
async def test_odd_keys_on_workers_with_different_hash_seeds(app, workers, journal, lock):
    keys = ["x" * 10_000, "x" * 9_999 + "y", "a\0b", "a\0c", "\ud800", "'; --", *keys_that_collide_in_32_bits(lock)]
    for queue in "12":
        await workers.start("--queue", queue, env={"PYTHONHASHSEED": queue})
    await app.dispatch_many([holds(lock, key) for key in keys], queue="1")
    await journal.wait("start", len(keys))
    await app.dispatch_many([holds(lock, key) for key in keys], queue="2")
    await has_counts(app, processing=len(keys), skipped=len(keys))


@pytest.mark.parametrize("lock", LOCKS)
async def test_two_schemas_do_not_share_locks(app, journal, lock):
    async with Queuety(app.dsn, schema=f"{app.schema}-B") as other, app.worker(), other.worker():
        refs = [await each.dispatch(holds(lock, "k")) for each in (app, other)]
        await journal.wait("start", 2)
        journal.release()
        assert await asyncio.gather(*(ref.result(30) for ref in refs)) == [None, None]
    await sql(app, f'DROP SCHEMA "{other.schema}" CASCADE')


async def test_one_worker_never_grants_an_advisory_lock_twice_and_leaves_none(app, journal):
    held = """SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1
              AND pid IN (SELECT pid FROM pg_locks WHERE classid = 'queuety.workers'::regclass)"""
    await app.dispatch_many([holds("advisory", "k")] * 10)
    async with app.worker():
        await has_counts(app, processing=1, skipped=9)
        assert await sql(app, held) == [(1,)]
        journal.release()
        await has_counts(app, completed=1, skipped=9)
        assert await sql(app, held) == [(0,)]


async def test_past_its_bound_on_advisory_locks_a_worker_defers(app, journal, monkeypatch):
    monkeypatch.setattr("queuety_async.worker.locks.MAX_LOCKS", 5)
    await app.dispatch_many([holds("advisory", str(n)) for n in range(8)])
    async with app.worker():
        await has_counts(app, processing=5, pending=3)
        journal.release()
        await has_counts(app, completed=8)
