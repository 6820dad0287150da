"""The job that most fault tests run, and ways to look at and hold up the database."""

import asyncio
import os
import time
from contextlib import asynccontextmanager, suppress

import asyncpg

from queuety_async import Job, current_job
from queuety_async.middleware import UniqueJob, WithoutOverlapping
from tests.support import eventually, held_until, note, sql


class Task(Job, max_attempts=1, backoff=0):
    """Waits for `journal.release(until)`, in the manner of `style`."""

    tag: str = ""
    until: str | None = None
    style: str = "polite"
    lock: str | None = None
    key: str = "k"
    release_after: float = 3600
    ballast: str = ""

    def middleware(self):
        locks = {"unique": UniqueJob(self.key), "row": WithoutOverlapping(self.key, self.release_after)}
        return [locks[self.lock]] if self.lock else []

    async def handle(self):
        note("start", tag=self.tag, attempt=current_job().attempt)
        try:
            if self.until:
                await getattr(self, f"_{self.style}")()
        except asyncio.CancelledError:
            note("cancelled", tag=self.tag)
            raise
        finally:
            note("end", tag=self.tag)
        return self.tag

    async def _polite(self):
        await held_until(self.until)

    async def _stubborn(self):
        while True:
            with suppress(asyncio.CancelledError):
                return await held_until(self.until)
            note("swallowed", tag=self.tag)

    async def _blocking(self):
        while not is_released(self.until):
            time.sleep(0.01)


def is_released(name):
    return os.path.exists(f"{os.environ['TEST_JOURNAL']}.{name}")


async def ended(ref, timeout=30):
    """Wait for a job to be over, and return its status, attempts and the types of its errors."""

    async def final():
        return (info := await ref.info()).status.is_final and info

    info = await eventually(final, timeout)
    return info.status, info.attempts, [error.type for error in info.errors]


CLEAN = ("completed", 1, [])


async def session_pid(app, process):
    """The backend that holds a worker's session, or None."""
    rows = await sql(
        app,
        """SELECT l.pid FROM pg_locks l JOIN queuety.workers w ON l.objid = w.id
           WHERE l.classid = 'queuety.workers'::regclass AND l.mode = 'ExclusiveLock' AND l.granted AND w.pid = $1""",
        process.pid,
    )
    return rows[0][0] if rows else None


async def heartbeats(app, process, count):
    """Wait for this many more signs of life from a worker."""
    seen = set()

    async def enough():
        seen.update(map(tuple, await sql(app, "SELECT seen_at FROM queuety.workers WHERE pid = $1", process.pid)))
        await asyncio.sleep(0.05)
        return len(seen) > count

    await eventually(enough, 30 + count)


@asynccontextmanager
async def claims_held_up(app, queue):
    """Claims from `queue` stop half-way until the block ends. It yields a wait for one to do so."""
    connection = await asyncpg.connect(app.dsn)
    await connection.execute(
        f"""SET search_path = {app.schema};
            SELECT pg_advisory_lock(hashtext('{app.schema}'));
            CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql AS $$
                BEGIN PERFORM pg_advisory_xact_lock_shared(hashtext('{app.schema}')); RETURN NEW; END $$;
            CREATE TRIGGER hold_up BEFORE UPDATE ON live FOR EACH ROW
                WHEN (NEW.status = 'processing' AND NEW.queue = '{queue}') EXECUTE FUNCTION hold_up()"""
    )
    blocked = "SELECT pid FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"
    try:
        yield lambda: eventually(lambda: connection.fetchval(blocked))
    finally:
        await connection.close()
