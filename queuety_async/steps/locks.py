"""Which of a run's locks its job keeps while it is suspended."""

from __future__ import annotations

import asyncio
from typing import Any, cast

import msgspec

from ..core.errors import DatabaseError
from ..core.gates import Gate
from ..limits.acquire import Permit
from ..limits.callers import Callers
from ..limits.wire import Definition, to_json
from ..middleware import ConcurrencyLimited
from ..worker.run import Run


def callers_of(run: Run) -> Callers:
    return cast(Callers, cast(Any, run.app).callers)


def exclusive_gates(run: Run) -> dict[int, Gate]:
    """The locks of its middleware and of its `acquire` blocks. A limit on concurrency only counts what is running."""
    permits = [
        holder for holder in callers_of(run).lock_holders if isinstance(holder, Permit) and holder.is_within(run)
    ]
    gates = [slot.gate for slot in (*run.held_locks(), *(slot for permit in permits for slot in permit.slots if slot))]
    return {
        gate.id: gate for gate in gates if gate.is_lock and gate.limit == 1 and gate.kind != ConcurrencyLimited.__name__
    }


async def keep_locks(run: Run) -> None:
    """Have the job itself hold the run's locks from now on. They do not expire, since they outlast every worker."""
    while not (run.interruptions or run.is_over):
        gates = [gate for id, gate in exclusive_gates(run).items() if id not in run.kept_locks]
        if not gates:
            return
        for gate in gates:
            run.limiter.ask_afresh(gate.id)  # The run's release will not free the lock, so nobody may take it over.
        locks = [msgspec.structs.replace(Definition.of(gate), expires=None, amount=1) for gate in gates]
        try:
            await run.services.client.db.fetch("keep_locks", run.id, run.claim, to_json(locks))
        except DatabaseError:
            await asyncio.sleep(0.2)  # If the outage lasts, the worker stops every run that holds a lock.
        else:
            run.kept_locks |= {gate.id for gate in gates}
