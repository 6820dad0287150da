"""Which of a run's locks its job keeps while it is suspended."""

from __future__ import annotations

from ..core.gates import Gate
from ..limits.acquire import Permit
from ..limits.wire import Definition
from ..middleware import ConcurrencyLimited
from ..worker.run import Run
from .layers import callers_of


def exclusive_gates(run: Run) -> dict[int, Gate]:
    """The locks of its middleware and of its `acquire` blocks. A limit on concurrency only counts what is running."""
    permits = [
        holder for holder in callers_of(run).lock_holders if isinstance(holder, Permit) and holder.is_within(run)
    ]
    gates = [slot.gate for slot in (*run.held_locks(), *(slot for permit in permits for slot in permit.slots if slot))]
    return {
        gate.id: gate for gate in gates if gate.is_lock and gate.limit == 1 and gate.kind != ConcurrencyLimited.__name__
    }


def locks_to_keep(run: Run) -> list[Definition]:
    """Those that the job does not keep yet. A kept lock does not expire, since it outlasts every worker."""
    locks = [Definition.of(gate) for id, gate in exclusive_gates(run).items() if id not in run.kept_locks]
    for lock in locks:
        lock.expires = None
    return locks
