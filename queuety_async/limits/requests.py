"""A request for slots that has to wait for its answer, and the sums of those that one statement carries."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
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


class Request(msgspec.Struct, eq=False):
    """It is granted all of its `needs`, which are at distinct gates, or none."""

    needs: Sequence[Need]
    priority: int
    future: asyncio.Future[list[Slot] | Refusal]
    keeper: Keeper
    advanced: list[Slot | None] | None = None
    """If it has had some slots from advances, these are all of its slots, with a gap for each of `needs`."""
    job_class: str | None = None
    waiting_since: float | None = None
    """When it began to wait for a hand-over."""

    def grant(self, asked_at: float) -> None:
        keeper = self.keeper
        slots = [Slot(gate, keeper, cost, asked_at) for gate, cost in self.needs]
        if self.advanced is not None:
            granted = iter(slots)
            slots = [next(granted) if slot is None else slot for slot in self.advanced]
        if self.future.done():
            for slot in slots:
                slot.release()
        else:
            self.future.set_result(slots)

    def refuse(self, answer: Refusal | Exception | None = None) -> None:
        """No answer is needed if its owner has stopped waiting."""
        for slot in self.advanced or ():
            if slot is not None:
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


class Asks:
    """Requests that need a gate with the same limit and priority share one ask for it. Positions count from 1."""

    def __init__(self, requests: list[Request]) -> None:
        self.amounts: dict[int, int] = {}
        """The total cost at each gate."""
        self.firsts: dict[int, tuple[Gate, int, int]] = {}
        """For each gate, as its first ask gives it: the gate, the priority, and the ask's position."""
        self._asks: list[tuple[Gate, int, int]] = []
        self._needs: tuple[list[int], list[int], list[int]] = [], [], []
        self._add(requests)

    def _add(self, requests: list[Request]) -> None:
        amounts, firsts, asks = self.amounts, self.firsts, self._asks
        numbers, choices, costs = self._needs
        positions: dict[tuple[int, int | None, int], int] = {}
        for number, request in enumerate(requests, 1):
            priority = request.priority
            for gate, cost in request.needs:
                position = positions.setdefault((id := gate.id, gate.limit, priority), len(asks) + 1)
                if position > len(asks):
                    asks.append((gate, priority, cost))
                    firsts.setdefault(id, (gate, priority, position))
                amounts[id] = amounts.get(id, 0) + cost
                numbers.append(number)
                choices.append(position)
                costs.append(cost)

    def columns(self, wants_advance: Callable[[Gate], bool] | None) -> AskColumns:
        terms: list[Definition] = []
        known: dict[tuple[object, ...], int] = {}
        term_numbers = []
        for gate, priority, cost in self._asks:
            wants = wants_advance is not None and wants_advance(gate)
            # Only a policy looks at the first cost, and few gates have one.
            key = gate.kind, gate.limit, gate.window, gate.decay, gate.expires, priority, wants, gate.policy and gate.id
            term_numbers.append(number := known.setdefault(key, len(terms) + 1))
            if number > len(terms):
                terms.append(each := Definition.of(gate))
                each.priority, each.cost, each.wants_advance = priority, cost, wants
        ids = [gate.id for gate, _, _ in self._asks]
        return AskColumns(
            to_json(terms),
            array_text(ids),
            [printable(gate.key, MAX_KEY) for gate, _, _ in self._asks],
            array_text(term_numbers),
            array_text([self.firsts[id][2] for id in ids]),
            array_text([self.amounts[id] for id in ids]),
            *map(array_text, self._needs),
        )
