"""Keeps a block of `acquire` from waiting for ever at a gate that its job, or a block around it, holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from weakref import WeakKeyDictionary

import anyio

from ..core.gates import Gate
from .owner import Owner
from .requests import Need

# Each open block, with its task. One may end in another context than it began in, so the next to begin drops it.
_blocks: ContextVar[list[tuple[object, Owner]] | None] = ContextVar("blocks", default=None)
_lent: WeakKeyDictionary[Owner, dict[int, anyio.CapacityLimiter]] = WeakKeyDictionary()


def note_block(task: object, permit: Owner) -> None:
    _blocks.set([*_open_blocks(), (task, permit)])


def _open_blocks() -> list[tuple[object, Owner]]:
    return [block for block in _blocks.get() or () if not block[1].is_over]


def _blocks_around(permit: Owner) -> list[tuple[object, Owner]]:
    """Another app's gates may have the same ids, and be other gates."""
    return [block for block in _open_blocks() if block[1].limiter is permit.limiter]


def locks_of(job: Owner) -> set[int]:
    """The ids of the locks and concurrency limits that a job's middleware holds."""
    return job.layer_locks if job.started else {slot.gate.id for slot in job.slots if slot and slot.gate.is_lock}


def slot_to_borrow(job: Owner, gate: Gate, task: object) -> anyio.CapacityLimiter:
    """A job's blocks take turns with a slot that its middleware holds. Raises `RuntimeError` if `task` has it."""
    slot = _lent.setdefault(job, defaultdict(partial(anyio.CapacityLimiter, 1)))[gate.id]
    if task in slot.statistics().borrowers:
        raise _would_wait_for_itself(gate)
    return slot


def check_own_locks(permit: Owner, task: object, needs: Sequence[Need]) -> None:
    """Raises `RuntimeError` if the outer blocks of `task` leave no room for these needs."""
    slots = [slot for other, outer in _blocks_around(permit) if other is task for slot in outer.slots if slot]
    for gate, cost in needs:
        if gate.is_lock and sum(slot.cost for slot in slots if slot.gate.id == gate.id) + cost > (gate.limit or 0):
            raise _would_wait_for_itself(gate)


def trials_around(permit: Owner, job: Owner | None) -> set[int]:
    """The ids of the throttles and breakers that have let in the job, or an outer block.

    That may be the one trial call that they allow, and then nothing inside it could pass them until it had ended.
    """
    owners = [outer for _, outer in _blocks_around(permit)] + ([] if job is None else [job])
    gates = [slot.gate for owner in owners for slot in owner.slots if slot]
    return {gate.id for gate in gates if gate.decay is not None or (gate.policy and gate.limit is None)}


def _would_wait_for_itself(gate: Gate) -> RuntimeError:
    return RuntimeError(f"an outer block of this task holds {gate}, so it would wait for itself: acquire that once")
