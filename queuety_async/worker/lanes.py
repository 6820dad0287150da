"""Where the worker's next jobs are. A lane is one priority of one queue."""

from __future__ import annotations

from time import monotonic
from typing import NamedTuple

import msgspec

LANES_PER_CLAIM = 32


class Head(NamedTuple):
    """The first job of a lane that may be unclaimed. Claiming from here skips the dead rows before it."""

    queue: str
    priority: int
    run_at: float
    id: int
    due_in: float


read_heads = msgspec.json.Decoder(list[Head]).decode


class Lanes:
    """Heads come from notifications, surveys and claims. The earliest wins, so none can hide a job."""

    def __init__(self) -> None:
        # The queues are in the order of their turns. A lane maps to its head, and when that is due.
        self._queues: dict[str, dict[int, tuple[Head, float]]] = {}

    def note(self, head: Head, not_before: float = 0) -> None:
        lanes = self._queues.setdefault(head.queue, {})
        due_at = monotonic() + max(head.due_in, not_before)
        if known := lanes.get(head.priority):
            head, due_at = min(head, known[0]), min(due_at, known[1])
        lanes[head.priority] = head, due_at

    def take_due(self) -> list[Head]:
        """Remove and return due lanes, in the order to claim from. What is left of them must be noted again."""
        now = monotonic()
        heads: list[Head] = []
        for queue, lanes in list(self._queues.items()):
            if not lanes:
                del self._queues[queue]
            due = [priority for priority, (_, due_at) in lanes.items() if due_at <= now]
            due.sort(reverse=True)
            heads += [lanes.pop(priority)[0] for priority in due[: LANES_PER_CLAIM - len(heads)]]
            if len(heads) == LANES_PER_CLAIM:
                break
        return heads

    def served(self, queue: str) -> None:
        """End the turn of `queue`, and of those before it, which gave all that they had."""
        order = list(self._queues)
        for name in order[: order.index(queue) + 1] if queue in self._queues else ():
            self._queues[name] = self._queues.pop(name)

    def next_due_in(self) -> float | None:
        times = [due_at for lanes in self._queues.values() for _, due_at in lanes.values()]
        return min(times) - monotonic() if times else None
