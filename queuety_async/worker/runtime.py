"""The parts of a running worker, and the wiring between them."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from time import monotonic
from typing import Any, Protocol

import anyio
import msgspec

from ..client.client import Client
from ..core.checks import printable
from ..core.context import App
from ..core.job import Middleware
from ..core.logs import get_logger
from ..core.propagation import Propagation
from ..core.service import Alarm, Service
from ..postgres.compatibility import OutdatedRelease
from ..postgres.messages import Message
from ..postgres.watchdog import Watchdog
from .exchange import Exchange
from .executor import Executor, Observer, Settings
from .interrupter import Interrupter
from .locks import AdvisoryLocks
from .maintenance import Maintenance
from .poller import Poller
from .run import Services
from .session import BEAT_EVERY, Session
from .thread_pool import ThreadPool
from .threads import watch_threads
from .wire import read_heads, read_offers

log = get_logger("queuety_async")

# A claim or a batch of outcomes may be large, and nobody is waiting to be told that it failed.
BULK_TIMEOUT = 19
MAX_LOCKS_SHOWN = 2000


class Host(App, Protocol):
    """What a worker needs of its app."""

    retention: float | None
    propagation: Propagation
    thread_clean_ups: list[Callable[[], object]]

    @property
    def middleware(self) -> Sequence[Middleware]: ...
    @property
    def observers(self) -> Sequence[Observer]: ...
    @property
    def worker_hooks(self) -> Sequence[Callable[[Any], AbstractAsyncContextManager[object]]]: ...
    @property
    def client(self) -> Client: ...
    async def __aenter__(self) -> object: ...
    async def __aexit__(self, *_: object) -> None: ...


class Runtime:
    """It has three connections, whatever the concurrency: its session, one for work, and one for maintenance."""

    def __init__(
        self,
        app: Host,
        queues: list[str] | None,
        concurrency: int,
        job_timeout: float,
        threads: int,
        retire: Callable[[OutdatedRelease], None],
    ) -> None:
        self._retire = retire
        self._db = db = app.client.db
        self._connections = [db.connection(timeout=BULK_TIMEOUT) for _ in range(2)]
        upkeep = self._connections[1]
        self.session = Session(db, queues, concurrency, self)
        self.exchange = exchange = Exchange(self._connections[0], upkeep, self.session, queues)
        self.slots, self.unrecorded = exchange.slots, exchange.completer.unrecorded
        self._locks = AdvisoryLocks(self.session, app.schema)
        settings = Settings(
            concurrency, job_timeout, app.middleware, app.observers, contextvars.copy_context(), app.propagation
        )
        progress = exchange.completer.note_progress
        self._threads = ThreadPool(threads, app.thread_clean_ups)
        services = Services(
            app, app.client, self.session, exchange.limiter, self._locks, progress, self._threads, exchange.checkpoints
        )
        self.slots.runner = self.executor = Executor(settings, services, self.slots, exchange.completer, upkeep)
        self._poller = Poller(upkeep, self.session, queues, exchange)
        self._maintenance = Maintenance(upkeep, queues, app.retention)
        self._interrupter = Interrupter(self.slots, upkeep, job_timeout)
        self._heartbeat = Service("keeping the worker's session", self._beat)
        self._doubt = Alarm(self._stop_holders_if_in_doubt)
        self._watchdog: Watchdog | None = None
        self._stop = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Raises `DatabaseError` unless it can open all of its connections, since it could not work without them.

        Raises `OutdatedRelease` if a newer release is waiting to upgrade the schema.
        """
        for connection in self._connections:
            await connection.connect()
        await self.session.check_release()
        await self.session.connect()
        watch_threads()
        self._watchdog = Watchdog(self._db, "stand_in_heartbeat", self.session, self._interrupter.on_blocked)
        # The services have a task of their own, so that the host may enter and leave the worker from different tasks.
        self._task = task = asyncio.create_task(self._run_services(), name="queuety-worker")
        # asyncio.run() ends by cancelling every task, which is no fault of the jobs.
        self.executor.is_abandoned = lambda: task.cancelling() > 0 or task.cancelled()
        task.add_done_callback(self._on_services_ended)

    async def _run_services(self) -> None:
        services = self._heartbeat, self._poller.service, *self._interrupter.services, *self._maintenance.services
        async with anyio.create_task_group() as group:
            for service in services:
                group.start_soon(service.run)
            await self._stop.wait()
            group.cancel_scope.cancel()

    def _on_services_ended(self, task: asyncio.Task[None]) -> None:
        if not self._stop.is_set():
            self.stop_claiming()
            log.critical(
                "worker %s has stopped working, though it was not shut down: its task failed or was cancelled",
                self.session.id,
                exc_info=None if task.cancelled() else task.exception(),
            )

    def on_message(self, message: Message) -> None:
        claimer, limiter = self.exchange.claimer, self.exchange.limiter
        match message.topic:
            case "due":
                claimer.note_heads(read_heads(message.data), message.clock)
            case "offers":
                for queue, priority, state in read_offers(message.data):
                    claimer.note_offer(queue, priority, needs_reply=state == "offered")
            case "lines":
                limiter.errands.shortened.extend(msgspec.json.decode(message.data))
            case "gates":
                limiter.errands.sweep = True
            case "changed":
                limiter.ask_afresh(msgspec.json.decode(message.data))
            case "cancelled":
                self._interrupter.check_soon()
            case "left":
                self._maintenance.recheck_lines()
            case "waits":
                self._maintenance.look_at_waits()
            case "poll":
                self._maintenance.catch_up()
                self._poller.read_all()

    def on_joined(self) -> None:
        self._doubt.set(self.session.trusted_until - monotonic())
        self._locks.batcher.wake()
        self.exchange.claimer.has_polled = False
        self._poller.read_all()
        self._interrupter.check_soon()

    def on_replaced(self) -> None:
        log.warning("this worker was given up for dead, and starts afresh as worker %s", self.session.id)
        self.slots.interrupt_all("its worker was given up for dead")

    def on_lost(self) -> None:
        if self._stop.is_set():
            return
        log.warning("the worker's session was lost; reconnecting")
        self._locks.lost()
        self._maintenance.rescue([])
        self._doubt.set(self.session.trusted_until - monotonic())
        self._heartbeat.wake()

    def on_outdated(self, error: OutdatedRelease) -> None:
        self._retire(error)

    def on_clock_stepped_back(self) -> None:
        self._maintenance.gates.wake()

    def _stop_holders_if_in_doubt(self) -> None:
        if not self.session.is_trusted:
            reason = "its worker lost touch with the database, and with it the job's lock"
            self.slots.interrupt_all(reason, lambda run: run.holds_lock)
        self._doubt.set(max(self.session.trusted_until - monotonic(), 0.1))

    async def _beat(self) -> float:
        held = [(slot, run.id) for run in self.slots.running if run.slots or run.locks for slot in run.held_locks()]
        locks = {
            (printable(slot.gate.kind, 100), printable(slot.gate.key, 300), id, slot.cost)
            for slot, id in held[:MAX_LOCKS_SHOWN]
        }
        self._maintenance.rescue(await self.session.beat(len(self.slots.running), locks))
        return BEAT_EVERY

    def stop_claiming(self) -> None:
        """What a statement still under way claims is never started, and goes back."""
        self.exchange.claimer.stop()
        self.slots.close()
        self.exchange.limiter.advances.close()

    async def leave(self) -> None:
        await self._halt()
        await self._connections[1].fetch("leave_workers", self.session.id)

    async def close(self) -> None:
        try:
            await self._halt()
        finally:
            self._threads.close()
            self.session.close()
            for connection in self._connections:
                connection.close()

    async def _halt(self) -> None:
        self._stop.set()
        if self._watchdog is not None:
            self._watchdog.stop()
        self.stop_claiming()
        await asyncio.gather(self._locks.batcher.stop(), self.exchange.stop())
        if self._task is not None:
            await asyncio.wait([self._task])
        self._doubt.clear()
