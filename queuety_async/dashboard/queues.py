"""Whether a queue's jobs have a worker that can run them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from ..admin import Admin, QueueInfo, WorkerInfo
from ..core.info import Status

MAX_SAMPLES = 5


class State(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    NO_WORKER = "no worker"
    UNKNOWN_JOBS = "unknown jobs"
    IDLE = "idle"


@dataclass(frozen=True)
class QueueRow:
    """`workers` counts those that listen to the queue, and `undefined` names pending jobs that none of them defines."""

    info: QueueInfo
    state: State
    workers: int
    undefined: list[str]


async def queue_rows(admin: Admin, queues: list[QueueInfo], workers: list[WorkerInfo]) -> list[QueueRow]:
    """A queue with pending jobs, none of them running, is active only if its workers define its newest ones.

    Reading those may take a scan, so it is done for the few queues that have waited longest. The rest are idle.
    """
    listeners = {q.name: [w for w in workers if w.queues is None or q.name in w.queues] for q in queues}
    idle = [queue for queue in queues if listeners[queue.name] and _is_idle(queue)]
    idle.sort(key=lambda queue: queue.oldest_due or 0, reverse=True)
    undefined = {queue.name: await _undefined(admin, queue, listeners[queue.name]) for queue in idle[:MAX_SAMPLES]}
    return [_row(queue, len(listeners[queue.name]), undefined.get(queue.name)) for queue in queues]


def _row(queue: QueueInfo, workers: int, undefined: list[str] | None) -> QueueRow:
    if queue.paused:
        state = State.PAUSED
    elif not workers:
        state = State.NO_WORKER
    elif undefined:
        state = State.UNKNOWN_JOBS
    elif undefined is None and _is_idle(queue):
        state = State.IDLE
    else:
        state = State.ACTIVE
    return QueueRow(queue, state, workers, undefined or [])


def _is_idle(queue: QueueInfo) -> bool:
    return not queue.paused and queue.counts[Status.PENDING] > 0 and not queue.counts[Status.PROCESSING]


async def _undefined(admin: Admin, queue: QueueInfo, workers: list[WorkerInfo]) -> list[str]:
    page = await admin.jobs(status=Status.PENDING, queue=queue.name)
    return sorted({job.name for job in page.jobs}.difference(*(worker.names for worker in workers)))
