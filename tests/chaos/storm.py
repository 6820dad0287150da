"""The faults. They come two at a time, from a shuffled deck that has each kind."""

import asyncio
import random
import signal
import time
from contextlib import contextmanager

from queuety_async import DatabaseError
from queuety_async.postgres.connection import QUERY_TIMEOUT
from tests.support import sql

from .jobs import BUSY_FOR, Slow
from .record import Fault

# Until the time in `refusing`, history refuses the outcome of one job in 300.
REFUSALS = """
    CREATE TABLE queuety.refusing AS SELECT now() AS until;
    ALTER TABLE queuety.refusing REPLICA IDENTITY FULL;
    CREATE FUNCTION queuety.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF clock_timestamp() < (SELECT until FROM queuety.refusing) THEN RAISE object_in_use; END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER refuse BEFORE INSERT ON queuety.history FOR EACH ROW WHEN (NEW.id % 300 = 0)
    EXECUTE FUNCTION queuety.refuse()"""


class Storm:
    def __init__(self, seed, app, server, seats, *, long):
        """With `long`, one stall outlasts the deadline of a statement."""
        self._random = random.Random(f"storm {seed}")
        self._app, self._server, self._idle = app, server, list(seats)
        self._kinds = [self.kill, self.terminate, self.freeze, self.disconnect, self.strand, self.stall, self.crash]
        self._kinds += [self.busy, self.crowd_out, self.refuse]
        self._deck = self._shuffled()
        if long:
            self._deck.insert(self._random.randrange(len(self._deck)), self.black_hole)
        self._first_deck = self._deck
        self._crashing = asyncio.Lock()
        self.faults = []
        self.complaints = []

    async def rage(self, dispatching):
        """Until the task `dispatching` is done, and each kind has had its turn."""

        async def lane():
            while self._first_deck or not dispatching.done():
                self._deck = self._deck or self._shuffled()
                strike = self._deck.pop()
                await asyncio.sleep(self._random.uniform(0.3, 1.5))
                seat = await self._victim()
                await strike(seat)
                self._idle.append(seat)

        async with asyncio.TaskGroup() as lanes:
            lanes.create_task(lane())
            lanes.create_task(lane())

    async def kill(self, seat):
        with self._fault("kill", seat, severs=True):
            self._signal(seat, signal.SIGKILL)
            await seat.process.exited()
        await seat.fill()

    async def terminate(self, seat):
        with self._fault("terminate", seat, severs=False):
            self._signal(seat, signal.SIGTERM)
            if status := await seat.process.exited(60):
                self.complaints.append(f"worker {seat.process.pid} left with status {status} on SIGTERM")
        await seat.fill()

    async def freeze(self, seat):
        with self._frozen("freeze", seat, severs=False):
            await asyncio.sleep(self._random.uniform(0.2, 4.5))

    async def disconnect(self, seat):
        """Some of a worker's connections, and of the dispatcher's."""
        with self._fault("disconnect", seat, severs=True):
            for _ in range(3):
                await self._end_connections([seat.role, "postgres"], share=0.6)
                await asyncio.sleep(self._random.uniform(0, 0.2))

    async def strand(self, seat):
        """A worker wakes to find that it was given up for dead, and that others are running its jobs."""
        with self._frozen("strand", seat, severs=True):
            await asyncio.sleep(0.1)
            await self._end_connections([seat.role], share=1)
            deadline = time.monotonic() + 8
            while time.monotonic() < deadline and await self._ask(
                "SELECT 1 FROM queuety.workers WHERE pid = $1", seat.process.pid
            ):
                await asyncio.sleep(0.1)
            await asyncio.sleep(self._random.uniform(0.6, 1.2))

    async def stall(self, seat):
        await self._stall("stall", seat, self._random.uniform(0.2, 4), drop=self._random.random() < 0.5)

    async def black_hole(self, seat):
        await self._stall("black hole", seat, QUERY_TIMEOUT + 3, drop=False)

    async def crash(self, _seat):
        async with self._crashing:
            with self._fault("crash", None, severs=True):
                await asyncio.to_thread(self._server.crash)
                await asyncio.sleep(self._random.uniform(0, 1))
                await asyncio.to_thread(self._server.start)

    async def busy(self, seat):
        with self._fault("busy", seat, severs=False):
            self._signal(seat, signal.SIGUSR1)
            await asyncio.sleep(BUSY_FOR + 0.6)

    async def crowd_out(self, seat):
        """A worker loses its connections, and the server will let it have only one or two again."""
        with self._fault("crowd out", seat, severs=True):
            await self._ask(f"ALTER ROLE {seat.role} CONNECTION LIMIT {self._random.randint(1, 2)}")
            await self._end_connections([seat.role], share=1)
            await asyncio.sleep(self._random.uniform(1, 4))
            await self._ask(f"ALTER ROLE {seat.role} CONNECTION LIMIT -1")

    async def refuse(self, _seat):
        with self._fault("refuse", None, severs=False):
            await self._ask("UPDATE queuety.refusing SET until = queuety.after(3)")
            await asyncio.sleep(3)

    async def _stall(self, kind, seat, seconds, *, drop):
        proxies = self._random.choice([[seat.session], [seat.others], [seat.session, seat.others]])
        requests = self._random.random() < 0.5
        with self._fault(kind, seat, severs=drop or seconds > QUERY_TIMEOUT):
            for proxy in proxies:
                proxy.stall(requests=requests)
            await asyncio.sleep(seconds)
            for proxy in proxies:
                if drop:
                    proxy.drop()
                proxy.resume()

    def _shuffled(self):
        return self._random.sample(self._kinds, len(self._kinds))

    async def _victim(self):
        """One that has a slow job, if any has."""
        rows = await self._ask(
            "SELECT w.pid FROM queuety.live j JOIN queuety.workers w ON w.id = j.worker WHERE j.name = $1",
            Slow.__job__.name,
        )
        busy = {pid for (pid,) in rows}
        seat = self._random.choice([seat for seat in self._idle if seat.process.pid in busy] or self._idle)
        self._idle.remove(seat)
        return seat

    def _fault(self, kind, seat, *, severs):
        self.faults.append(Fault(kind, seat and seat.process.pid, severs))
        return self.faults[-1]

    @contextmanager
    def _frozen(self, kind, seat, *, severs):
        with self._fault(kind, seat, severs=severs):
            self._signal(seat, signal.SIGSTOP)
            yield
            self._signal(seat, signal.SIGCONT)

    def _signal(self, seat, number):
        if seat.process.poll() is not None:
            self.complaints.append(f"worker {seat.process.pid} had stopped by itself")
        seat.process.send_signal(number)

    async def _end_connections(self, roles, share):
        await self._ask(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = ANY ($1) "
            "AND backend_type = 'client backend' AND pid <> pg_backend_pid() AND random() < $2",
            roles,
            share,
        )

    async def _ask(self, text, *args):
        return await insist(self._app, text, *args)


async def insist(app, text, *args):
    """Run SQL, waiting out an outage."""
    deadline = time.monotonic() + 120
    while True:
        try:
            return await sql(app, text, *args)
        except DatabaseError as error:
            if error.sqlstate or time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.1)
