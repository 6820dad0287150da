"""The worker's round trip: one statement records outcomes, runs the limits and claims, and then the next does."""

from __future__ import annotations

import asyncio

import msgspec

from ..core.errors import DatabaseError, Return
from ..core.job import registry
from ..core.logs import get_logger
from ..core.service import Alarm, Backoff
from ..limits.limiter import Batch, Limiter
from ..postgres.batching import Batcher
from ..postgres.connection import Connection
from .claimer import Claimer
from .completer import Completer, Entry, parkings_of
from .session import Session
from .slots import Slots
from .wire import Answer, WorkArguments, claimed_jobs, with_claim

log = get_logger("queuety_async")

# A worker that is more than this many seconds from the database asks early for room that is about to open.
DISTANT = 0.004
LARGE = 64
# These classes of SQLSTATE may strike after the procedure has committed, as a timeout does.
_UNSURE = ("53", "57", "XX")


class Exchange:
    """Only one round trip is under way at a time, so what the worker knows between two is all that it has."""

    def __init__(self, connections: list[Connection], session: Session, queues: list[str] | None) -> None:
        """The first connection is its own. It borrows the second under load, or if the first cannot connect."""
        self._connections = connections
        self._session = session
        self._queues = queues
        self._backoff = Backoff("recording and claiming jobs")
        self._sweep_alarm = Alarm(self._sweep)
        self._generation = 0
        self._is_in_doubt = False
        self._has_failed = False
        self.batcher = Batcher(self._flush)
        self.limiter = Limiter(self.batcher.wake)
        self.completer = Completer(self.batcher.wake)
        self.claimer = Claimer(queues, self.limiter, self.batcher.wake)
        self.slots = Slots()

    @property
    def _lead(self) -> float:
        round_trip = self._connections[0].round_trip
        return 1.5 * round_trip if round_trip > DISTANT else 0

    def sweep_in(self, delay: float | None) -> None:
        """Serve the gates that are due by then. Half of the lead makes up for the way there and back."""
        if delay is not None:
            self._sweep_alarm.set(delay - 1.5 * self._lead)

    def _sweep(self) -> None:
        self.limiter.errands.sweep = True

    async def stop(self) -> None:
        self._sweep_alarm.clear()
        self.completer.stop()
        await self.batcher.stop()

    async def _flush(self) -> None:
        if self._is_in_doubt and not await self._resync():
            return
        arguments = WorkArguments()
        outcomes = self.completer.take_batch(arguments)
        # After a failure nothing is claimed until a statement has gone through.
        if self._session.is_connected and not (self._has_failed and outcomes):
            room = self.slots.room() - self.completer.backlog
            self.claimer.plan(arguments, room, self.slots.concurrency, self.slots.may_run_suspect)
        claims = arguments.lanes is not None or arguments.look_for_suspect
        if not (outcomes or claims or arguments.progress or self.limiter.has_news):
            return
        limits = self._add_limits(arguments, outcomes)
        try:
            answer = await (self._work_in_halves if self._can_halve(arguments, outcomes, limits) else self._work)(
                arguments
            )
        except Exception as error:
            await self._recover(outcomes, limits, error)
            return
        self._has_failed = False
        self._backoff.succeeded()
        self._apply(arguments, outcomes, limits, answer)
        if any(answer["refusals"] or ()):
            await asyncio.sleep(0)  # The refused join their lines before a later job's request goes out.

    async def _work(self, arguments: WorkArguments, connection: Connection | None = None) -> Answer:
        answer = await (connection or self._connections[0]).call("work", arguments)
        if not answer["known"]:
            raise DatabaseError("this worker has been given up for dead, and has yet to join again")
        return answer

    def _can_halve(self, arguments: WorkArguments, outcomes: list[Entry], limits: Batch | None) -> bool:
        """Whether there is much to claim and much else to do, and no line is known to need a share of the slots."""
        return (
            min(arguments.wanted, len(outcomes) + (len(limits.requests) if limits else 0)) >= LARGE
            and arguments.lanes is not None
            and not (arguments.look_for_suspect or self.claimer.expects_lines)
            and self._connections[1].is_idle
        )

    async def _work_in_halves(self, arguments: WorkArguments) -> Answer:
        """Claim on the second connection while the first does the rest, so that the server uses two cores."""
        claim, rest = arguments.halves()
        claiming = asyncio.create_task(self._work(claim, self._connections[1]))
        try:
            answer = await self._work(rest)
        except BaseException:
            self._is_in_doubt = True  # Whatever the other half claims goes back.
            await asyncio.gather(claiming, return_exceptions=True)
            raise
        try:
            return with_claim(answer, await claiming)
        except DatabaseError:
            # The rest has committed, so it stands. The claim is undone, and made again by the next statement.
            self._is_in_doubt = True
            self.claimer.failed()
            return answer

    def _add_limits(self, arguments: WorkArguments, outcomes: list[Entry]) -> Batch | None:
        arguments.worker, arguments.generation = self._session.id, self._generation
        arguments.classes, arguments.served = list(registry), self._queues
        if not (self.limiter.has_news or arguments.lines):
            return None
        limits = self.limiter.collect(parkings_of(outcomes) if arguments.lines else ())
        for name, value in msgspec.structs.asdict(limits.arguments).items():
            setattr(arguments, name, value)
        arguments.lead = self._lead
        return limits

    def _apply(self, arguments: WorkArguments, outcomes: list[Entry], limits: Batch | None, answer: Answer) -> None:
        self.completer.succeeded(outcomes, answer["refused"])
        prepaid = {} if limits is None else self.limiter.answer(limits, answer)
        runs = self.slots.fill(claimed_jobs(answer), prepaid, was_wanted=arguments.wanted)
        self.completer.unrecorded.update(runs)
        self.claimer.succeeded(arguments, answer, len(runs), len(prepaid))
        if arguments.look_for_suspect and self.slots.may_run_suspect and len(runs) < arguments.wanted:
            self.claimer.has_suspects = False
        self.sweep_in(answer["wake_in"])
        if outcomes:
            self.batcher.wake()

    async def _recover(self, outcomes: list[Entry], limits: Batch | None, error: Exception) -> None:
        self.completer.failed(outcomes, error)
        self.claimer.failed()
        self.limiter.fail(limits or self.limiter.collect(), lambda: Return("its limits could not be checked"))
        self._has_failed = True
        self.batcher.wake()
        sqlstate = getattr(error, "sqlstate", None)
        if getattr(error, "may_have_committed", True) or (sqlstate or "").startswith(_UNSURE):
            self._is_in_doubt = True
        if sqlstate is None or len(outcomes) <= 1:
            await self._pause_after(error)

    async def _pause_after(self, error: Exception) -> None:
        own, *others = self._connections
        if not own.is_connected and others[0].is_connected:
            self._connections = [*others, own]
        await self._backoff.failed(error)

    async def _resync(self) -> bool:
        """A statement may have committed although its answer was lost. Undo its claims, and restate what is held."""
        self._generation += 1
        runs = list(self.completer.unrecorded)
        known = [run.id for run in runs], [run.claim for run in runs]
        try:
            ((returned, gates),) = await self._connections[0].fetch(
                "resync", self._session.id, self._generation, *known
            )
        except Exception as error:
            self.limiter.fail(self.limiter.collect(), lambda: Return("its limits could not be checked"))
            await self._pause_after(error)
            self.batcher.wake()
            return False
        if returned:
            log.warning("returned %d jobs that were claimed by a statement whose answer was lost", returned)
        self.limiter.accounts.report_levels(gates)
        self._is_in_doubt = False
        return True
