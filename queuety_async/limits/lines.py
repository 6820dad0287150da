"""Works out which line an owner joins when it has to wait."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ..core.gates import Gate, hash64
from .owner import Owner
from .requests import Need
from .wire import Definition, Parking


class Line(NamedTuple):
    """A job's place at the limits. `stack` stands for all its gates, so that a deploy which changes them shows."""

    id: int
    stack: int
    gate: Gate
    needs: list[Need]
    costs: list[int] | None
    """Its cost at each gate, or None if they are all 1."""

    @classmethod
    def of(cls, id: int, stack: int, gate: Gate, needs: list[Need]) -> Line:
        costs = [cost for _, cost in needs]
        return cls(id, stack, gate, needs, None if costs.count(1) == len(costs) else costs)

    def parking(self, priority: int, tenant: str) -> Parking:
        gates = [gate for gate, _ in self.needs]
        needs = [msgspec.structs.replace(Definition.of(gate), reason=str(gate)) for gate in gates]
        ids, capacities = [gate.id for gate in gates], [gate.limit for gate in gates]
        return Parking(self.id, self.gate.id, priority, tenant, ids, capacities, needs, costs=self.costs)


def needs_of(owner: Owner, gate: Gate) -> list[Need]:
    """What an owner that waits at `gate` must be granted at once, if it is to get past it. It is sorted by gate.

    At a gate that it never asked, it only waits for that to be open.
    """
    last = owner.last_needs if any(needed.id == gate.id for needed, _ in owner.last_needs) else ()
    if owner.needs == tuple(last):
        return sorted(last, key=_gate_id) if last else [(gate, 0)]
    taken = [(slot.gate, slot.cost) for slot in owner.slots if slot.gate.id == gate.id]
    return sorted(merge([*owner.needs, *(last or taken[-1:] or [(gate, 0)])]), key=_gate_id)


def merge(needs: Iterable[Need]) -> list[Need]:
    """One need for each gate, with the highest cost that was asked for, and the strictest limit that it fits."""
    merged: dict[int, Need] = {}
    for gate, cost in needs:
        known, known_cost = merged.get(gate.id, (gate, cost))
        strict, loose = (known, gate) if (known.limit or 0) <= (gate.limit or 0) else (gate, known)
        highest = max(cost, known_cost)
        merged[gate.id] = strict if highest <= (strict.limit or highest) else loose, highest
    return list(merged.values())


def stack_of(gates: Iterable[Gate]) -> int:
    return _hash(frozenset([(gate.id, gate.limit or 0) for gate in gates]))


def line_of(lane: tuple[object, ...], declared: Sequence[Gate], needs: list[Need], gate: Gate) -> Line:
    """Jobs share a line if they have the same class and lane, the same gates, and need the same of those now."""
    needed = [needed for needed, _ in needs]
    stack = stack_of([*declared, *needed])
    return Line.of(_hash((stack, *lane, *map(_gate_id, needs))), stack, gate, needs)


def _gate_id(need: Need) -> int:
    return need[0].id


@lru_cache(4096)
def _hash(parts: tuple[object, ...] | frozenset[tuple[int, int]]) -> int:
    return hash64(repr(parts if isinstance(parts, tuple) else sorted(parts)))
