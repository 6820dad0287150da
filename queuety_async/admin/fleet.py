"""Which jobs the live workers can run."""

from __future__ import annotations

from collections.abc import Iterable

from .records import WorkerInfo


class Fleet:
    """The live workers, and the queues that they must leave alone."""

    def __init__(self, workers: Iterable[WorkerInfo], paused: Iterable[str]) -> None:
        self.workers = [worker for worker in workers if worker.alive]
        self.paused = set(paused)

    def serving(self, queue: str) -> list[WorkerInfo]:
        return [worker for worker in self.workers if worker.queues is None or queue in worker.queues]

    def undefined(self, queue: str, names: Iterable[str]) -> list[str]:
        """Those of these classes that none of a queue's workers defines, if it has any workers."""
        workers = self.serving(queue)
        return sorted(set(names).difference(*(worker.names for worker in workers))) if workers else []

    def obstacle(self, queue: str, name: str) -> str | None:
        """Why no job of this class can start in this queue, if none can."""
        if queue in self.paused:
            return f"the queue '{queue}' is paused"
        if not self.serving(queue):
            return f"no live worker serves the queue '{queue}'"
        if self.undefined(queue, [name]):
            return f"no worker on the queue '{queue}' defines {name}"
        return None
