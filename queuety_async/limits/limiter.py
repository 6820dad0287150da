"""Gathers a process's requests for slots into one statement, and hands out the answers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic

from ..core.gates import Gate, GateState, Slot
from .accounts import Accounts
from .advances import Advances
from .handovers import Handovers
from .requests import Asks, Need, Refusal, Request, in_order_of
from .wire import (
    Answer,
    Definition,
    Errands,
    LimitsArguments,
    Parking,
    Report,
    ReportColumns,
    read_advances,
    read_grants,
    read_states,
    to_json,
)

# A process that has this many requests for one statement is busy, and asks for advances.
BUSY = 32
# After a gate has refused a job, others are parked there without asking, until a line is served or this many
# seconds pass with no job parked.
CROWDED_FOR = 0.5


@dataclass(slots=True)
class Prepaid:
    """The room that a job or a caller was granted as it left its line, by gate id, until it takes or returns that."""

    room: dict[int, tuple[Definition, int]]
    asked_at: float
    not_before: float | None


@dataclass(slots=True)
class Batch:
    """What one statement carries for the limits."""

    arguments: LimitsArguments
    requests: list[Request]
    asks: Asks
    reports: list[Report]
    errands: Errands
    looks: list[tuple[int, asyncio.Future[GateState]]]
    sent_at: float


class Limiter:
    """Its user sends what `collect` returns, one statement at a time, and then calls `answer` or `fail`."""

    def __init__(self, send_soon: Callable[[], None]) -> None:
        self._send_soon = send_soon
        self._new_future = asyncio.get_running_loop().create_future
        self._requests: list[Request] = []
        self._looks: list[tuple[int, asyncio.Future[GateState]]] = []
        self._errands: Errands | None = None
        self._crowded: set[int] = set()
        self._crowded_until = 0.0
        self.accounts = Accounts(send_soon)
        self.advances = Advances(self.accounts)
        self._handovers = Handovers(self.accounts, self._ask)

    @property
    def errands(self) -> Errands:
        """The errands of the next statement, to add to."""
        if self._errands is None:
            self._errands = Errands()
            self._send_soon()
        return self._errands

    @property
    def has_news(self) -> bool:
        return bool(self._requests or self._errands or self.accounts.has_news)

    @property
    def is_crowded(self) -> bool:
        """Whether a gate has just refused someone."""
        return monotonic() < self._crowded_until

    async def take(
        self, needs: Sequence[Need], priority: int, handover_class: str | None = None
    ) -> list[Slot] | Refusal:
        """Take a slot at each of these distinct gates, or at none. It waits only for those that no advance covers.

        A job that would wait if it were refused gives its class, and may then be handed a lock by another.
        """
        advanced, missing = self.advances.take(needs, priority) if self.advances.by_gate else ([], needs)
        if not missing:
            return advanced
        request = Request(missing, priority, self._new_future(), self.accounts, advanced, handover_class)
        gate, cost = missing[0]
        may_be_handed = handover_class is not None and len(missing) == 1 and cost == gate.limit and gate.is_lock
        if may_be_handed:
            self._handovers.wait_or_ask(request)
        else:
            self._ask(request)
        try:
            answer = await request.future
        except asyncio.CancelledError:
            request.release_unheard()
            raise
        if may_be_handed:
            self._handovers.note_taken(request)
        return in_order_of(needs, answer) if advanced and isinstance(answer, list) else answer

    def _ask(self, request: Request) -> None:
        if not self._requests:
            self._send_soon()
        self._requests.append(request)

    def ask_afresh(self, gate_id: int) -> None:
        """Something has changed at this gate, so the next to need it must ask the database."""
        self.advances.end(gate_id)
        self._handovers.end(gate_id)

    def crowded_gate(self, needs: Sequence[Need]) -> Gate | None:
        """A gate that has just refused others. Parking there unasked is safe, since parking serves the gate."""
        if self._crowded and self.is_crowded:
            for gate, _ in needs:
                if gate.id in self._crowded:
                    return gate
        return None

    def look(self, gate: Gate) -> asyncio.Future[GateState]:
        self.errands.looks.append(gate.id)
        self._looks.append((gate.id, future := self._new_future()))
        return future

    def recheck(self, line: int) -> None:
        """A job from this line had other gates than the line has. Two more are tried, so the rest soon follow."""
        errands = self.errands
        if line not in errands.outdated:
            errands.outdated.append(line)
            errands.rechecks.append(0)
        errands.rechecks[errands.outdated.index(line)] += 2

    def give_back(self, prepaid: Prepaid) -> None:
        for gate_id, (_, cost) in prepaid.room.items():
            self.accounts.subtract(gate_id, cost)
        prepaid.room = {}

    def collect(self, parkings: Iterable[Parking] = ()) -> Batch:
        """Take all that has gathered, with the lines that this statement's jobs or callers join."""
        reports, settlements = self.accounts.collect()
        errands, self._errands = self._errands or Errands(), None
        errands.parkings, errands.settlements = list(parkings), settlements
        for request in self._requests:  # The list grows by those who waited for a lock behind a cancelled request.
            if request.future.done():
                request.refuse()
                self._handovers.end(request.needs[0][0].id)
        requests = sorted([request for request in self._requests if not request.future.done()], key=_urgency)
        looks, self._looks, self._requests = self._looks, [], []
        asks = Asks(requests)
        arguments = LimitsArguments(
            ReportColumns.of(reports) if reports else None,
            asks.columns(self.advances.is_wanted if len(requests) >= BUSY else None) if requests else None,
            to_json(errands),
        )
        return Batch(arguments, requests, asks, reports, errands, looks, monotonic())

    def answer(self, batch: Batch, row: Answer) -> dict[int, Prepaid]:
        """Answer the requests. Returns what lines were granted, by the id of the job, or of a caller's line."""
        states = read_states(row["gates"] or "{}")
        for report in batch.reports:
            report.charged_at = row["clock"]
        for gate_id, look in batch.looks:
            if not look.done():
                look.set_result(states.get(gate_id, GateState()))
        if row["refusals"] is None:
            self._grant_all(batch, read_advances(row["advances"] or "{}"))
        if row["refusals"] and (refused := self._grant_some(batch, row["refusals"], states)):
            self._crowded, self._crowded_until = refused, monotonic() + CROWDED_FOR
        elif row["grants"] not in (None, "[]"):
            self._crowded_until = 0
        elif batch.errands.parkings and self.is_crowded:
            self._crowded_until = monotonic() + CROWDED_FOR  # Those that were parked unasked found no room either.
        return self._read_grants(row["grants"], batch.sent_at) if row["grants"] else {}

    def _grant_all(self, batch: Batch, advances: dict[int, int]) -> None:
        for gate_id, ask in batch.asks.firsts.items():
            self.accounts.add(gate_id, ask.total)
            if gate_id in advances:
                self.advances.add(ask.gate, ask.priority, advances[gate_id], batch.sent_at)
        for request in batch.requests:
            request.grant(batch.sent_at)

    def _grant_some(self, batch: Batch, refusals: list[int], states: dict[int, GateState]) -> set[int]:
        """A refusal is the position of a need among those of the whole batch. Returns the gates that are crowded."""
        crowded, position = set(), 0
        for request, refusal in zip(batch.requests, refusals, strict=True):
            if refusal:
                gate = request.needs[refusal - position - 1][0]
                state = states.get(gate.id, GateState())
                if state.override is None:
                    crowded.add(gate.id)
                request.refuse(Refusal(gate, state))
                self.ask_afresh(gate.id)
            else:
                for gate, cost in request.needs:
                    self.accounts.add(gate.id, cost)
                request.grant(batch.sent_at)
            position += len(request.needs)
        return crowded

    def fail(self, batch: Batch, error: Callable[[], Exception]) -> None:
        """The database gave no answer, which is neither a grant nor a refusal. All who are asking get `error()`."""
        self._handovers.end_all()
        self.advances.end_all()
        requests, looks = batch.requests + self._requests, batch.looks + self._looks
        self._requests, self._looks = [], []
        for request in requests:
            request.refuse(error())
        for _, look in looks:
            if not look.done():
                look.set_exception(error())
        self._restore(batch)

    def put_back(self, batch: Batch) -> None:
        """The statement was refused for something else that it carried, so all of this goes with the next."""
        self._requests[:0], self._looks[:0] = batch.requests, batch.looks
        self.errands.looks.extend(batch.errands.looks)
        self.errands.sweep |= batch.errands.sweep
        self._restore(batch)

    def _restore(self, batch: Batch) -> None:
        self.accounts.restore(batch.reports, batch.errands.settlements)
        for name in "withdrawn", "shortened", "outdated", "rechecks":
            if lost := getattr(batch.errands, name):
                getattr(self.errands, name).extend(lost)

    def _read_grants(self, text: str, asked_at: float) -> dict[int, Prepaid]:
        granted = {}
        for grant in read_grants(text):
            for job, costs in zip(grant.jobs, grant.costs, strict=True):
                room = {need.id: (need, costs[n] if costs else 1) for n, need in enumerate(grant.needs)}
                for gate_id, (_, cost) in room.items():
                    self.accounts.add(gate_id, cost)
                granted[grant.line if job is None else job] = Prepaid(room, asked_at, grant.not_before)
        return granted


def _urgency(request: Request) -> int:
    return -request.priority
