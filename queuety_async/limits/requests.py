"""A request for slots that has to wait for its answer, and the sums of those that one statement carries."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from ..core.checks import printable
from ..core.gates import Gate, GateState, Keeper, Slot
from ..postgres.arrays import array_text
from .wire import MAX_KEY, AskColumns, Definition, to_json

Need = tuple[Gate, int]
"""A gate, and the cost to take there."""


class Refusal(NamedTuple):
    gate: Gate
    state: GateState = GateState()


def in_order_of(needs: Sequence[Need], slots: Iterable[Slot]) -> list[Slot]:
    """The slot at each need's gate."""
    by_gate = {slot.gate.id: slot for slot in slots}
    return [by_gate[gate.id] for gate, _ in needs]


class Request(msgspec.Struct, eq=False):
    """It is granted all of its `needs`, which are at distinct gates, or none."""

    needs: Sequence[Need]
    priority: int
    future: asyncio.Future[list[Slot] | Refusal]
    keeper: Keeper
    advanced: Sequence[Slot] = ()
    """The slots that it has had from advances, which go back unless it is granted the rest."""
    handover_class: str | None = None
    """The class of its job, if that may wait for another job to hand it a lock."""
    waiting_since: float | None = None
    """When it began to wait for a hand-over."""

    def grant(self, asked_at: float) -> None:
        slots = [*self.advanced]
        for gate, cost in self.needs:
            slots.append(Slot(gate, self.keeper, cost, asked_at))
        if self.future.done():
            for slot in slots:
                slot.release()
        else:
            self.future.set_result(slots)

    def refuse(self, answer: Refusal | Exception | None = None) -> None:
        """No answer is needed if its owner has stopped waiting."""
        for slot in self.advanced:
            slot.release()
        if answer is None or self.future.done():
            return
        if isinstance(answer, Refusal):
            self.future.set_result(answer)
        else:
            self.future.set_exception(answer)

    def release_unheard(self) -> None:
        """The answer may have come just before its owner was cancelled."""
        future = self.future
        if future.done() and not future.cancelled() and future.exception() is None:
            answer = future.result()
            for slot in answer if isinstance(answer, list) else ():
                slot.release()


class Ask(msgspec.Struct, gc=False):
    """What the requests of one priority, which give one limit, need of a gate. `cost` is that of the first of them."""

    gate: Gate
    priority: int
    cost: int
    position: int
    """It counts from 1."""
    total: int = 0
    """A gate's first ask has the sum of all the costs there."""


class Asks:
    """The requests of one statement, summed up by gate."""

    def __init__(self, requests: list[Request]) -> None:
        self.firsts: dict[int, Ask] = {}
        """The first ask at each gate."""
        self._others: dict[tuple[int, int | None, int], Ask] = {}
        self._asks: list[Ask] = []
        # For each need of each request, these have the request's number, its ask's position and its cost.
        self._requests: list[int] = []
        self._choices: list[int] = []
        self._costs: list[int] = []
        for number, request in enumerate(requests, 1):
            priority = request.priority
            for gate, cost in request.needs:
                first = self.firsts.get(gate.id)
                if first is None:
                    first = self.firsts[gate.id] = Ask(gate, priority, cost, len(self._asks) + 1)
                    self._asks.append(first)
                first.total += cost
                is_like_first = first.priority == priority and first.gate.limit == gate.limit
                self._requests.append(number)
                self._choices.append((first if is_like_first else self._other_ask(gate, priority, cost)).position)
                self._costs.append(cost)

    def _other_ask(self, gate: Gate, priority: int, cost: int) -> Ask:
        key = gate.id, gate.limit, priority
        if key not in self._others:
            self._others[key] = ask = Ask(gate, priority, cost, len(self._asks) + 1)
            self._asks.append(ask)
        return self._others[key]

    def columns(self, wants_advance: Callable[[Gate], bool] | None) -> AskColumns:
        terms, term_numbers = self._terms(wants_advance)
        firsts = [self.firsts[ask.gate.id] for ask in self._asks]
        return AskColumns(
            terms=to_json(terms),
            ids=array_text([ask.gate.id for ask in self._asks]),
            keys=[printable(ask.gate.key, MAX_KEY) for ask in self._asks],
            term_numbers=array_text(term_numbers),
            numbers=array_text([first.position for first in firsts]),
            amounts=array_text([first.total for first in firsts]),
            requests=array_text(self._requests),
            choices=array_text(self._choices),
            costs=array_text(self._costs),
        )

    def _terms(self, wants_advance: Callable[[Gate], bool] | None) -> tuple[list[Definition], list[int]]:
        """The distinct terms of the asks, keys aside, and the number of each ask's terms."""
        terms: list[Definition] = []
        known: dict[tuple[object, ...], int] = {}
        numbers = []
        for ask in self._asks:
            gate, priority = ask.gate, ask.priority
            wants = wants_advance is not None and wants_advance(gate)
            # Only a policy looks at the first cost, and few gates have one.
            key = gate.kind, gate.limit, gate.window, gate.decay, gate.expires, priority, wants, gate.policy and gate.id
            if (number := known.get(key)) is None:
                terms.append(each := Definition.of(gate))
                each.priority, each.cost, each.wants_advance = priority, ask.cost, wants
                number = known[key] = len(terms)
            numbers.append(number)
        return terms, numbers
