"""Three worker processes, each behind proxies of its own."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from tests.rig import Proxy, dsn_at
from tests.support import Workers, eventually, sql

# A worker with many slots uses its second connection the most.
CONCURRENCY = {"first": 100, "second": 100, "third": 400}


class Seat:
    """A worker and its successors. Its role tells its connections apart, and its session has its own proxy."""

    def __init__(self, role, workers, folder, session, others):
        self.role, self.session, self.others = role, session, others
        self._workers, self._folder = workers, folder
        self.process = None

    async def fill(self):
        """Like a supervisor, start it again if it starts during an outage."""
        while True:
            direct = dsn_at(self.session.port, self.role)
            options = "--direct-dsn", direct, "--concurrency", str(CONCURRENCY[self.role])
            self.process = self._workers.spawn(
                *options, dsn=dsn_at(self.others.port, self.role), env={"CHAOS_RECORD": str(self._folder)}
            )
            await eventually(lambda: self.process.poll() is not None or " started " in self.process.log, 60)
            if " started " in self.process.log:
                return
            assert "PostgreSQL" in self.process.log, self.process.log


@asynccontextmanager
async def fleet(app, server, folder):
    """Yield the seats, and the list of every process that has sat in one."""
    workers = Workers(app, "tests.chaos.jobs", folder)
    async with AsyncExitStack() as stack:
        seats = []
        for role in CONCURRENCY:
            # It is no superuser, since no connection limit applies to those.
            await sql(app, f"CREATE ROLE {role} LOGIN IN ROLE postgres, pg_signal_backend")
            proxies = [await stack.enter_async_context(Proxy(server)) for _ in range(2)]
            seats.append(Seat(role, workers, folder, *proxies))
        try:
            await asyncio.gather(*(seat.fill() for seat in seats))
            yield seats, workers.all
        finally:
            for process in workers.all:
                process.kill()
                process.wait()
