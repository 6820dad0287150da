"""The parts of a running worker, and the wiring between them."""

from __future__ import annotations

import asyncio
import logging
from datetime import datetime
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import anyio

from ..core.service import Alarm, Service
from .claimer import Claimer
from .executor import Executor
from .lanes import Head
from .ledger import Ledger
from .session import BEAT_EVERY, Session
from .watchdog import Watchdog

if TYPE_CHECKING:
    from ..app import Queuety

log = logging.getLogger("queuety_async")

# A claim or a batch of outcomes may be large, and nobody is waiting to be told that it failed.
BULK_TIMEOUT = 19
AUDIT_EVERY = 5
HOUSEKEEPING_EVERY = 10
ORPHANS_EVERY = 30


class Crew:
    """Four connections, whatever the concurrency: the session, claims, the ledger, and chores."""

    def __init__(self, app: Queuety, queues: list[str] | None, concurrency: int, job_timeout: float) -> None:
        db = app.db
        self._retention = app.retention
        self._links = [db.connection(timeout=BULK_TIMEOUT) for _ in range(3)]
        claims, writes, self._chores = self._links
        self.session = Session(db, queues, concurrency, self)
        self.ledger = Ledger(writes, self.session)
        self.executor = Executor(app, concurrency, job_timeout, self._chores, self.session, self.ledger)
        self.claimer = Claimer(claims, queues, self.session, self.executor, self.ledger)
        self.executor.on_free_slot = self.ledger.on_recorded = self.claimer.batcher.wake
        self._watchdog = Watchdog(db, self.executor)
        self._dead: list[tuple[int, datetime]] = []
        self._audit_again = False
        self._doubt = Alarm(self._stop_holders_if_in_doubt)

        self._heartbeat = Service("keeping the worker's session", self._beat)
        self._rescue = Service("rescuing jobs", self._rescue_dead)
        self._audit = Service("checking for cancelled jobs", self._audit_runs)
        self._survey = Service("looking for jobs", partial(self.claimer.survey, self._chores))
        self._routines = [
            self._heartbeat,
            self._rescue,
            self._audit,
            self._survey,
            Service("enforcing job_timeout", self.executor.enforce_deadlines),
            Service("looking for orphaned jobs", self._return_orphans),
            Service("pruning", self._keep_house),
        ]
        self._stop = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        # In a task of its own, so that the host may enter and leave the worker from different tasks.
        self._task = task = asyncio.create_task(self._run_routines(), name="queuety-worker")
        # asyncio.run() ends by cancelling every task, which is no fault of the jobs.
        self.executor.is_abandoned = lambda: task.cancelling() > 0 or task.cancelled()
        self._task.add_done_callback(self._on_routines_ended)

    def _on_routines_ended(self, task: asyncio.Task[None]) -> None:
        if not self._stop.is_set():
            self.claimer.stop()
            log.critical(
                "worker %s has stopped working, though it was not shut down: its task failed or was cancelled",
                self.session.id,
                exc_info=None if task.cancelled() else task.exception(),
            )

    async def _run_routines(self) -> None:
        async with anyio.create_task_group() as group:
            for routine in self._routines:
                group.start_soon(routine.run)
            await self._stop.wait()
            group.cancel_scope.cancel()

    def on_message(self, message: list[Any]) -> None:
        match message:
            case ["due", *head]:
                self.claimer.note(Head(*head))
            case ["survey"]:
                self._survey.wake()
            case ["audit"]:
                self._audit_again = True
                self._audit.wake()

    def on_replaced(self) -> None:
        log.warning("this worker was given up for dead, and starts afresh as worker %s", self.session.id)
        self.executor.give_back("its worker was given up for dead")

    def on_joined(self) -> None:
        self._doubt.set(self.session.trusted_until - monotonic())
        self.executor.locks.batcher.wake()
        self.claimer.has_surveyed = False
        self._survey.wake()
        self._audit.wake()

    def on_lost(self) -> None:
        if self._stop.is_set():
            return
        log.warning("the worker's session was lost; reconnecting")
        self.executor.locks.lost()
        self._doubt.set(self.session.trusted_until - monotonic())
        self._heartbeat.wake()

    def _stop_holders_if_in_doubt(self) -> None:
        if not self.session.is_trusted:
            self.executor.give_back(
                "its worker lost touch with the database, and with it the job's lock",
                lambda run: any(slot and slot.gate.is_lock for slot in run.slots),
            )
        self._doubt.set(max(self.session.trusted_until - monotonic(), 0.1))

    async def _beat(self) -> float:
        self._dead = await self.session.beat(len(self.executor.running), self.executor.locks.describe())
        if self._dead:
            self._rescue.wake()
        return BEAT_EVERY

    async def _rescue_dead(self) -> float:
        while self._dead and self.session.is_connected:
            id, seen_at = self._dead.pop()
            ((returned,),) = await self._chores.fetch("rescue", id, seen_at)
            if returned is not None:
                log.warning("worker %d was lost; %d jobs go back in their queues", id, returned)
        return 3600

    async def _return_orphans(self) -> float:
        """A claim can commit just after its worker has left or been rescued."""
        await self._chores.fetch("return_strays", None, None)
        return ORPHANS_EVERY

    async def _audit_runs(self) -> float:
        # Word of a cancellation can overtake the answer to the claim, so it is followed by a second look.
        again, self._audit_again = self._audit_again, False
        await self.executor.audit()
        return 0.25 if again else AUDIT_EVERY

    async def _keep_house(self) -> float:
        steps: list[tuple[Any, ...]] = [("prune_gates",), ("fold_tallies",)]
        if self._retention is not None:
            steps.insert(0, ("prune_history", self._retention))
        more = [(await self._chores.fetch(*step))[0][0] for step in steps]
        return 0.01 if any(more) else min(HOUSEKEEPING_EVERY, max(self._retention or HOUSEKEEPING_EVERY, 0.5))

    async def leave(self) -> None:
        await self._halt()
        await self._chores.fetch("leave_workers", self.session.id)

    async def close(self) -> None:
        try:
            await self._halt()
        finally:
            self.session.close()
            for link in self._links:
                link.close()

    async def _halt(self) -> None:
        self._stop.set()
        self._watchdog.stop()
        self.claimer.stop()
        await asyncio.gather(self.claimer.batcher.stop(), self.executor.locks.batcher.stop(), self.ledger.stop())
        if self._task is not None:
            await asyncio.wait([self._task])
        self._doubt.clear()
