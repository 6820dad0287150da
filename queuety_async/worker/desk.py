"""Gathers what this worker's jobs have to say to each gate into one visit, and shares out the answer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from ..core.checks import printable
from ..core.gates import Gate, Slot
from .outcome import Return

if TYPE_CHECKING:
    from .run import Run

Ask = tuple["Run", Gate, asyncio.Future[Slot]]

BOUNCES = 5  # Claims that spent no attempt, after which a job keeps its room at the gate that woke it.


class Visit(msgspec.Struct, omit_defaults=True, gc=False):
    """The argument of visit_gate() in SQL."""

    id: int
    # The gate's definition, which is unknown if a job was only woken by it.
    kind: str | None = None
    key: str | None = None
    capacity: int | None = None
    span: float | None = None
    decay: float | None = None
    expires: float | None = None
    # Reports. `held` is a level, not a change, so that a visit can be repeated.
    held: int | None = None
    counted: int = 0
    succeeded: bool = False
    close_for: float | None = None
    # Requests for a slot, from jobs woken by this gate, by another, and by none; and the last job to ask.
    called: int = 0
    rerouted: int = 0
    fresh: int = 0
    job: int | None = None
    # Jobs that this gate woke: that never asked; that no longer use it; that now wait at another gate.
    forgone: int = 0
    obsolete: int = 0
    diverted: int = 0
    diverted_to: int | None = None
    diverted_job: int | None = None
    bounced: bool = False
    # Jobs that are being parked here: the first in line, and the gates that they all need.
    first_priority: int | None = None
    first_job: int | None = None
    needs: frozenset[int] | None = None


class Desk:
    def __init__(self, send_soon: Callable[[], None]) -> None:
        self._send_soon = send_soon
        self._new_future = asyncio.get_running_loop().create_future
        self._held: dict[int, int] = {}
        self._visits: dict[int, Visit] = {}
        self._asks: dict[int, list[Ask]] = {}
        self._asked: dict[int, list[Ask]] = {}  # those whose visits are under way
        self._asked_at = 0.0

    @property
    def asking(self) -> int:
        return sum(map(len, self._asks.values())) + sum(map(len, self._asked.values()))

    @property
    def is_in_use(self) -> bool:
        return monotonic() < self._asked_at + 1

    def take(self, run: Run, gate: Gate) -> asyncio.Future[Slot]:
        future = self._new_future()
        if run.woken_by == gate.id:
            # The strictest of its layers on this gate decides, or a laxer one would wake more than fit.
            gate = min([gate, *(g for g in run.gates() if g.id == gate.id)], key=lambda g: g.limit or 0)
        if len(run.slots) > 16:  # A handler may take and release any number in turn.
            run.slots = tuple(filter(None, run.slots))
        for slot in run.slots:
            if slot.gate.id == gate.id and slot:
                if (slot.gate.limit or 0) <= (gate.limit or 0):
                    future.set_result(Slot(gate, partial(_release_shared, slot), False, slot.asked_at))
                    return future
                slot.release()

        visit = self._visit(gate)
        if gate.limit is not None and (visit.capacity is None or gate.limit < visit.capacity):
            visit.capacity = gate.limit
        if gate.expires is not None:
            visit.expires = max(gate.expires, visit.expires or 0)
        asks = self._asks.setdefault(gate.id, [])
        if run.woken_by is None:
            asks.append((run, gate, future))
            visit.fresh += 1
        elif run.woken_by == gate.id and not run.came_to_gate:
            run.came_to_gate = True
            asks.insert(visit.called, (run, gate, future))
            visit.called += 1
        else:
            asks.insert(visit.called + visit.rerouted, (run, gate, future))
            visit.rerouted += 1
        visit.job = asks[0][0].id
        return future

    def close(self, gate: Gate, seconds: float) -> None:
        visit = self._visit(gate)
        visit.close_for = max(seconds, visit.close_for or 0)

    def note_departure(self, run: Run, parked_at: Gate | None) -> None:
        """For a run that ends by waiting at a gate, or began by being woken from one."""
        needs = frozenset(gate.id for gate in run.gates())
        if parked_at is not None:
            visit = self._visit(parked_at)
            visit.needs = needs if visit.needs is None else needs & visit.needs
            if visit.first_job is None or (-run.priority, run.id) < (
                -(visit.first_priority or 0),
                visit.first_job,
            ):
                visit.first_priority, visit.first_job = run.priority, run.id
        diverted = parked_at is not None and parked_at.id != run.woken_by
        if run.woken_by is not None and (diverted or not run.came_to_gate):
            visit = self._visits.setdefault(run.woken_by, Visit(run.woken_by))
            if not run.came_to_gate:
                visit.forgone += 1
                visit.obsolete += run.woken_by not in needs
            if diverted and parked_at is not None and visit.diverted_to in (None, parked_at.id):
                visit.diverted += 1
                visit.diverted_to, visit.diverted_job = parked_at.id, run.id
                visit.bounced |= run.claim - run.attempt >= BOUNCES

    def _visit(self, gate: Gate) -> Visit:
        visit = self._visits.get(gate.id)
        if visit is None:
            visit = self._visits[gate.id] = Visit(gate.id)
            self._send_soon()
        if visit.kind is None:
            visit.kind, visit.key = printable(gate.kind, 100), printable(gate.key, 300)
            visit.capacity, visit.span, visit.decay = gate.limit, gate.window, gate.decay
        return visit

    def _release(self, slot: Slot, count: bool, success: bool) -> None:
        gate = slot.gate
        if held := self._held.pop(gate.id) - 1:
            self._held[gate.id] = held
        visit = self._visit(gate)
        if count:
            visit.counted += 1
        if success:
            visit.succeeded = True

    def collect(self) -> list[Visit]:
        visits = list(self._visits.values())
        for visit in visits:
            if visit.kind is not None:
                visit.held = self._held.get(visit.id, 0)
        self._visits, self._asked, self._asks = {}, self._asks, {}
        if self._asked:
            self._asked_at = monotonic()
        return visits

    def answer(self, answers: list[int]) -> bool:
        """`answers` has three numbers for each gate: its id, the slots granted, and whether it is `taken`.

        Returns whether anyone was refused.
        """
        release, refused = self._release, False
        for id, granted, taken in zip(answers[::3], answers[1::3], answers[2::3], strict=True):
            if granted:
                self._held[id] = self._held.get(id, 0) + granted
            # Those that this gate woke come first, and if any of them is refused, so is everyone after.
            for place, (run, gate, future) in enumerate(self._asked.pop(id, ())):
                if place < granted:
                    slot = Slot(gate, release, False, self._asked_at)
                    run.slots += (slot,)
                    hand_over(run, future, slot)
                elif not future.done():
                    future.set_result(Slot(gate, taken=bool(taken)))
                    refused = True
        return refused

    def turn_away(self, visits: list[Visit]) -> None:
        """The database gave no answer, which is neither a grant nor a refusal. The askers go back in the queue."""
        for visit in (*visits, *self._visits.values()):
            visit.forgone += visit.called
            visit.called = visit.rerouted = visit.fresh = 0
        for asks in (*self._asked.values(), *self._asks.values()):
            send_back(asks, "its limits could not be checked")
        self._asked, self._asks = {}, {}


def _release_shared(outer: Slot, _inner: Slot, count: bool, _success: bool) -> None:
    if count:
        outer.release(count=True)


def hand_over(run: Run, future: asyncio.Future[Slot], slot: Slot) -> None:
    """Give a granted slot to its asker, or straight back if that has gone."""
    if future.done() or run not in run.executor.running:
        slot.release()
    if not future.done():
        future.set_result(slot)


def send_back(asks: Iterable[Ask], reason: str) -> None:
    for _, _, future in asks:
        if not future.done():
            future.set_exception(Return(reason))
