from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, ClassVar

from ..environment import GRAPHILE_VERSION, NODE_PACKAGES
from ..harness import Child, program
from . import KEYS, Contender
from .roles import BATCH

BATCHED = {"completeJobBatchDelay": 0, "failJobBatchDelay": 0}
SETTINGS = {
    "plain": {"concurrentJobs": 100, "localQueue": {"size": 1000}, **BATCHED},
    # A queue that falls free sends no notification, so only a poll finds its next job.
    "named-queues": {"concurrentJobs": 24, "localQueue": {"size": 500}, "pollInterval": 10, **BATCHED},
}


class Adapter(Contender):
    package = "graphile-worker"
    modes: ClassVar = {
        "plain": "100 concurrent jobs, a `localQueue` of 1,000, `completeJobBatchDelay: 0`, a pool of 10, no log",
        "named-queues": "1,000 queues in rotation, 24 concurrent jobs, a `localQueue` of 500, `pollInterval: 10`",
    }
    busy = "SELECT max(id) IS NOT NULL FROM graphile_worker._private_jobs"
    queued = "SELECT count(*) FROM graphile_worker._private_jobs"
    # It deletes a job that succeeds, and keeps one that fails.
    succeeded = f"SELECT {{jobs}} - ({queued})"

    @classmethod
    def version(cls) -> str:
        return GRAPHILE_VERSION

    @classmethod
    def start(cls, role: str, dsn: str, mode: str, **options: Any) -> AbstractAsyncContextManager[Child]:
        task = {
            "packages": str(NODE_PACKAGES),
            "role": role,
            "settings": {"connectionString": dsn, **SETTINGS[mode]},
            "queues": KEYS if mode == "named-queues" else 0,
            "batch": BATCH,
            "options": options,
        }
        # NO_LOG_SUCCESS saves it from building a line for each job.
        return program(["node", str(Path(__file__).with_suffix(".mjs"))], task, NO_LOG_SUCCESS="1")
