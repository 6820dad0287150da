"""Gathers a process's requests for slots into one statement, and hands out the answers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from ..core.gates import Gate, GateState, Slot
from ..postgres.arrays import array_text
from .accounts import Accounts
from .wire import Answer, Definition, Errands, LimitsArguments, Parking, Report, read_grants, read_states, to_json

Need = tuple[Gate, int]
"""A gate, and the cost to take there."""

# After a gate has refused a job, others are parked there without asking, until a line is served or this many
# seconds pass with no job parked.
CROWDED_FOR = 0.5


class Refusal(NamedTuple):
    gate: Gate
    state: GateState = GateState()


_Request = tuple[int, Sequence[Need], "asyncio.Future[list[Slot] | Refusal]"]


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
    requests: list[_Request]
    reports: list[Report]
    errands: Errands
    looks: list[tuple[int, asyncio.Future[GateState]]]
    sent_at: float


class Limiter:
    """Its user sends what `collect` returns, one statement at a time, and then calls `answer` or `fail`."""

    def __init__(self, send_soon: Callable[[], None]) -> None:
        self._send_soon = send_soon
        self._new_future = asyncio.get_running_loop().create_future
        self._requests: list[_Request] = []
        self._looks: list[tuple[int, asyncio.Future[GateState]]] = []
        self._errands: Errands | None = None
        self._crowded: set[int] = set()
        self._crowded_until = 0.0
        self.accounts = Accounts(send_soon)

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

    def request(self, needs: Sequence[Need], priority: int) -> asyncio.Future[list[Slot] | Refusal]:
        """Ask for a slot at each of these distinct gates, or for none."""
        future = self._new_future()
        if not self._requests:
            self._send_soon()
        self._requests.append((priority, needs, future))
        return future

    def crowded_gate(self, needs: Sequence[Need]) -> Gate | None:
        """A gate that has just refused others. Parking there unasked is safe, since parking serves the gate."""
        if self.is_crowded:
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
        requests = [request for request in self._requests if not request[2].done()]
        requests.sort(key=lambda request: -request[0])
        looks, self._looks, self._requests = self._looks, [], []
        arguments = _ask_for(requests) if requests else LimitsArguments()
        arguments.reports, arguments.errands = to_json(reports), to_json(errands)
        return Batch(arguments, requests, reports, errands, looks, monotonic())

    def answer(self, batch: Batch, row: Answer) -> dict[int, Prepaid]:
        """Answer the requests. Returns what lines were granted, by the id of the job, or of a caller's line."""
        clock, refusals = row["clock"], row["refusals"] or ()
        states = read_states(row["gates"] or "{}")
        for report in batch.reports:
            report.charged_at = clock
        for gate_id, look in batch.looks:
            if not look.done():
                look.set_result(states.get(gate_id, GateState()))
        refused, position = set(), 0
        for (_, needs, future), refusal in zip(batch.requests, refusals, strict=True):
            if refusal:
                gate = needs[refusal - position - 1][0]
                state = states.get(gate.id, GateState())
                if state.override is None:
                    refused.add(gate.id)
                if not future.done():
                    future.set_result(Refusal(gate, state))
            else:
                self._grant(needs, future, batch.sent_at)
            position += len(needs)
        if refused:
            self._crowded, self._crowded_until = refused, monotonic() + CROWDED_FOR
        elif row["grants"] not in (None, "[]"):
            self._crowded_until = 0
        elif batch.errands.parkings and self.is_crowded:
            self._crowded_until = monotonic() + CROWDED_FOR  # Those that were parked unasked found no room either.
        return self._read_grants(row["grants"], batch.sent_at) if row["grants"] else {}

    def fail(self, batch: Batch, error: Callable[[], Exception]) -> None:
        """The database gave no answer, which is neither a grant nor a refusal. All who are asking get `error()`."""
        futures: list[asyncio.Future[Any]] = [future for _, _, future in batch.requests + self._requests]
        futures += [future for _, future in batch.looks + self._looks]
        self._requests, self._looks = [], []
        for future in futures:
            if not future.done():
                future.set_exception(error())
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

    def _grant(self, needs: Sequence[Need], future: asyncio.Future[list[Slot] | Refusal], asked_at: float) -> None:
        accounts, slots = self.accounts, []
        for gate, cost in needs:
            accounts.add(gate.id, cost)
            slots.append(Slot(gate, accounts, cost, asked_at))
        if future.done():
            for slot in slots:
                slot.release()
        else:
            future.set_result(slots)

    def _read_grants(self, text: str, asked_at: float) -> dict[int, Prepaid]:
        granted = {}
        for grant in read_grants(text):
            for job, costs in zip(grant.jobs, grant.costs, strict=True):
                room = {need.id: (need, costs[n] if costs else 1) for n, need in enumerate(grant.needs)}
                for gate_id, (_, cost) in room.items():
                    self.accounts.add(gate_id, cost)
                granted[grant.line if job is None else job] = Prepaid(room, asked_at, grant.not_before)
        return granted


def _ask_for(requests: list[_Request]) -> LimitsArguments:
    """Requests that need a gate with the same limit and priority share one ask for it. Positions count from 1."""
    asks: list[Definition] = []
    positions: dict[tuple[int, int | None, int], int] = {}
    numbers: dict[int, int] = {}
    request_numbers, choices, costs = [], [], []
    for number, (priority, needs, _) in enumerate(requests, 1):
        for gate, cost in needs:
            position = positions.get(key := (gate.id, gate.limit, priority))
            if position is None:
                asks.append(ask := Definition.of(gate))
                position = positions[key] = len(asks)
                ask.number, ask.priority, ask.cost = numbers.setdefault(gate.id, position), priority, cost
            request_numbers.append(number)
            choices.append(position)
            costs.append(cost)
    return LimitsArguments(None, to_json(asks), *map(array_text, (request_numbers, choices, costs)))
