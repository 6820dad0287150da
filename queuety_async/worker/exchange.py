"""The worker's round trip: one statement records outcomes, runs the limits and claims, and then the next does."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Collection
from time import monotonic

import msgspec

from ..core.errors import DatabaseError, Return
from ..core.job import registry
from ..core.logs import get_logger
from ..core.service import Alarm, Backoff
from ..limits.limiter import Batch, Limiter, Prepaid
from ..postgres.batching import Batcher
from ..postgres.connection import Connection
from .checkpoints import Checkpoints
from .claimer import Claimer
from .completer import Completer, Entry, parkings_of, successor_lanes_of
from .lanes import Key
from .payloads import fill_in_payloads
from .session import Session
from .slots import Slots
from .wire import Answer, WorkArguments, claimed_jobs

log = get_logger("queuety_async")

# A worker that is more than this many seconds from the database asks early for room that is about to open.
DISTANT = 0.004
LARGE = 64
# These classes of SQLSTATE may strike after the procedure has committed, as a timeout does.
_UNSURE = ("53", "57", "XX")
_READ_ONLY = "25006"
# When the server refuses the exchange its own connection, it borrows another for this many seconds.
BORROW_FOR = 10
RESYNC_AGAIN_AFTER = 1


class Exchange:
    """One statement is under way at a time, so what the worker knows between two is all that it has.

    Under load, a second goes beside it on the spare connection, so that the server uses two cores and neither it nor
    the worker waits for the other. That one only claims from the lanes, or records plain successes, and it is let
    finish before anything is made of a failure.
    """

    def __init__(self, own: Connection, spare: Connection, session: Session, queues: list[str] | None) -> None:
        """It borrows the spare connection under load, and while the server will not let its own connect."""
        self._own = own
        self._spare = spare
        self._borrow_until = 0.0
        self._session = session
        self._queues = queues
        self._backoff = Backoff("recording and claiming jobs")
        self._sweep_alarm = Alarm(self._sweep)
        self._resync_alarm = Alarm(self._resync_soon)
        self._generation = 0
        self._is_in_doubt = False
        self._has_failed = False
        self._is_claiming_on_the_side = False
        self._side: asyncio.Task[None] | None = None
        self.batcher = Batcher(self._flush)
        self.limiter = Limiter(self.batcher.wake)
        self.completer = Completer(self._record_soon)
        self.checkpoints = Checkpoints(self.batcher.wake)
        self.claimer = Claimer(queues, self.limiter, self.batcher.wake)
        self.slots = Slots()

    @property
    def is_idle(self) -> bool:
        return self.batcher.is_idle and self._side is None

    @property
    def _lead(self) -> float:
        round_trip = self._own.round_trip
        return 1.5 * round_trip if round_trip > DISTANT else 0

    def sweep_in(self, delay: float | None) -> None:
        """Serve the gates that are due by then. Half of the lead makes up for the way there and back."""
        if delay is not None:
            self._sweep_alarm.set(delay - 1.5 * self._lead)

    def _sweep(self) -> None:
        self.limiter.errands.sweep = True

    def _resync_soon(self) -> None:
        self._is_in_doubt = True
        self.batcher.wake()

    async def stop(self) -> None:
        self._resync_alarm.clear()
        self._sweep_alarm.clear()
        self.completer.stop()
        await self.batcher.stop()
        if self._side is not None:
            self._side.cancel()
            await self._side_ended()

    async def _flush(self) -> None:
        try:
            if self._is_in_doubt:
                await self._resync()
            if ids := self.completer.ids_to_check_for_locks():
                ((locked,),) = await (await self._connection()).fetch("locked_jobs", ids)
                self.completer.note_locked(set(locked))
        except Exception as error:
            await self._recover([], None, error)
        else:
            await self._send()

    def _rewind_if_all_are_back(self) -> None:
        """Claiming goes on once the jobs that were given back are in their lanes, and it begins with them."""
        if self.slots.rewind_to and not (self._is_claiming_on_the_side or self.completer.has_jobs_to_return):
            self.claimer.rewind(self.slots.rewind_to)
            self.slots.rewind_to.clear()

    async def _send(self) -> None:
        self._rewind_if_all_are_back()
        arguments = WorkArguments()
        outcomes = self.completer.take_batch(arguments)
        # An outcome that has failed alone goes alone, so that it fails nothing else and is blamed for nothing else.
        goes_alone = len(outcomes) == 1 and outcomes[0].failures > 0
        # After a failure no step is stored, and nothing is claimed, until a statement has gone through.
        is_careful = outcomes and (self._has_failed or goes_alone)
        writes = [] if is_careful else self.checkpoints.take_batch(arguments)
        if not (is_careful or self._is_claiming_on_the_side):
            # A large statement's claim goes on the side, where it could not see the jobs that the rest releases.
            self._plan_claim(arguments, successor_lanes_of(outcomes) if len(outcomes) < LARGE else ())
        claims = arguments.lanes is not None or arguments.look_for_suspect
        if not (outcomes or writes or claims or arguments.progress or self.limiter.has_news):
            return
        has_limits = arguments.parks_jobs or (self.limiter.has_news and not goes_alone)
        limits = self._add_limits(arguments, outcomes) if has_limits else None
        if self._is_worth_halving(arguments, len(outcomes) + (len(limits.requests) if limits else 0)):
            claim, arguments = arguments.halves()
            self._is_claiming_on_the_side = True
            self._side = asyncio.create_task(self._claim_on_the_side(claim))
        try:
            answer = await self._work(arguments)
        except Exception as error:
            self.checkpoints.failed(writes, error)
            await self._recover(outcomes, limits, error)
            return
        self._has_failed = False
        self._backoff.succeeded()
        if writes:
            self.checkpoints.answer(writes, answer["checkpoint_answer"])
        self._apply(arguments, outcomes, limits, answer)
        if any(answer["refusals"] or ()):
            await asyncio.sleep(0)  # The refused join their lines before a later job's request goes out.

    def _plan_claim(self, arguments: WorkArguments, successor_lanes: Collection[Key] = ()) -> None:
        if self._session.is_connected:
            slots = self.slots
            self.claimer.plan(arguments, self._room, slots.concurrency, slots.may_run_suspect, successor_lanes)

    @property
    def _room(self) -> int:
        return self.slots.room() - self.completer.backlog

    async def _work(self, arguments: WorkArguments, connection: Connection | None = None) -> Answer:
        arguments.worker, arguments.generation = self._session.id, self._generation
        arguments.classes, arguments.served = list(registry), self._queues
        connection = self._unblocked(connection or await self._connection())
        answer = await connection.call("work", arguments)
        await fill_in_payloads(self._unblocked(connection), answer)
        # An answer may arrive after the worker has joined again. What it grants was taken back meanwhile.
        if not answer["known"] or arguments.worker != self._session.id:
            raise DatabaseError("this worker was given up for dead", may_have_committed=answer["known"])
        return answer

    def _unblocked(self, connection: Connection) -> Connection:
        """Maintenance may take the spare connection between any two statements, and no claim must wait for that."""
        return self._own if self._own.is_connected and not connection.is_idle else connection

    def _is_worth_halving(self, arguments: WorkArguments, other_work: int) -> bool:
        is_large = arguments.lanes is not None and min(arguments.wanted, other_work) >= LARGE
        return is_large and self._side is None and self._may_claim_on_the_side

    @property
    def _may_use_spare(self) -> bool:
        return self._own.is_connected and self._spare.is_idle and not (self._has_failed or self._is_in_doubt)

    @property
    def _may_claim_on_the_side(self) -> bool:
        """A claim on the side takes all the free slots, so nothing but the lanes may be known to need any."""
        return self._may_use_spare and not (self.claimer.has_suspects or self.claimer.expects_lines)

    async def _claim_on_the_side(self, claim: WorkArguments) -> None:
        """Claim on the spare connection, for as long as there is much to claim."""
        try:
            while claim.lanes is not None:
                claimed = self._start_runs(claim, await self._work(claim, self._spare), {})
                claim = WorkArguments()
                if min(claimed, self._room) >= LARGE and self._may_claim_on_the_side:
                    self._plan_claim(claim)
                    claim, _ = claim.halves()
        except Exception:
            # The claim is undone, and made again by the next statement, which deals with the fault if it lasts.
            self._is_in_doubt = True
            self.claimer.failed()
        finally:
            self._side, self._is_claiming_on_the_side = None, False
            self.batcher.wake()

    def _record_soon(self) -> None:
        if not self.batcher.is_idle and self._side is None and len(self.completer.unrecorded) >= 2 * LARGE:
            self._side = asyncio.create_task(self._record_on_the_side(), context=contextvars.Context())
        self.batcher.wake()

    async def _record_on_the_side(self) -> None:
        """Record the successes that have gathered behind a slow statement, as one that passes many turns on is."""
        arguments, outcomes = WorkArguments(), []
        try:
            if self._may_use_spare and (outcomes := self.completer.take_plain_successes(arguments, LARGE)):
                self.completer.succeeded(outcomes, (await self._work(arguments, self._spare))["refused"])
        except Exception as error:
            self._has_failed = True
            self.completer.failed(outcomes, error)
        finally:
            self._side = None
            self.batcher.wake()

    async def _side_ended(self) -> None:
        if self._side is not None:
            await asyncio.wait([self._side])

    def _add_limits(self, arguments: WorkArguments, outcomes: list[Entry]) -> Batch:
        limits = self.limiter.collect(parkings_of(outcomes) if arguments.parks_jobs else ())
        for name, value in msgspec.structs.asdict(limits.arguments).items():
            setattr(arguments, name, value)
        arguments.lead = self._lead
        return limits

    def _apply(self, arguments: WorkArguments, outcomes: list[Entry], limits: Batch | None, answer: Answer) -> None:
        self.completer.succeeded(outcomes, answer["refused"])
        prepaid = {} if limits is None else self.limiter.answer(limits, answer)
        self._start_runs(arguments, answer, prepaid)
        self.sweep_in(answer["wake_in"])
        if outcomes:
            self.batcher.wake()

    def _start_runs(self, arguments: WorkArguments, answer: Answer, prepaid: dict[int, Prepaid]) -> int:
        """Returns how many jobs were claimed."""
        runs = self.slots.fill(claimed_jobs(answer), prepaid, self.claimer.claiming_from, was_wanted=arguments.wanted)
        self.completer.unrecorded.update(runs)
        self.claimer.succeeded(arguments, answer, len(runs), len(prepaid))
        has_no_suspect = self.slots.may_run_suspect and not self.slots.rewind_to  # One may have just gone back.
        if arguments.look_for_suspect and has_no_suspect and len(runs) < arguments.wanted:
            self.claimer.has_suspects = False
        return len(runs)

    async def _recover(self, outcomes: list[Entry], limits: Batch | None, error: Exception) -> None:
        self._has_failed = True
        await self._side_ended()
        self.completer.failed(outcomes, error)
        self.claimer.failed()
        self.batcher.wake()
        sqlstate = getattr(error, "sqlstate", None)
        if getattr(error, "may_have_committed", True) or (sqlstate or "").startswith(_UNSURE):
            self._is_in_doubt = True
        if outcomes and sqlstate not in (None, _READ_ONLY):
            # One of the outcomes is the likely cause, and the completer sees to that. The rest is sent again.
            if limits is not None:
                self.limiter.put_back(limits)
        else:
            self.limiter.fail(limits or self.limiter.collect(), lambda: Return("its limits could not be checked"))
            await self._backoff.failed(error)

    async def _connection(self) -> Connection:
        if not self._own.is_connected and monotonic() >= self._borrow_until:
            try:
                await self._own.connect()
            except DatabaseError:
                if not self._spare.is_connected:
                    raise
                self._borrow_until = monotonic() + BORROW_FOR
        return self._own if self._own.is_connected else self._spare

    async def _resync(self) -> None:
        """A statement may have committed although its answer was lost. Undo its claims, and restate what is held."""
        await self._side_ended()
        connection = await self._connection()
        self._generation += 1
        runs = list(self.completer.unrecorded)
        known = [run.id for run in runs], [run.claim for run in runs]
        (answer,) = await connection.fetch("resync", self._session.id, self._generation, *known)
        if answer["returned"]:
            log.warning("returned %d jobs that were claimed by a statement whose answer was lost", answer["returned"])
        if answer["has_locked"]:
            self._resync_alarm.set(RESYNC_AGAIN_AFTER)
        self.limiter.accounts.report_levels(answer["gates"])
        self._is_in_doubt = False
