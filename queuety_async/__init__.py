"""An asyncio job queue on PostgreSQL, with rate limits, throttles and locks that hold across workers."""

from . import steps
from .app import Queuety
from .client.ref import JobRef
from .core.context import JobContext, current_job
from .core.errors import (
    Bury,
    ConfigurationError,
    DatabaseError,
    Defer,
    DispatchError,
    JobFinished,
    JobNotFound,
    JobTimeout,
    LimitTimeout,
    LockExpired,
    NoResult,
    PayloadError,
    QueuetyError,
    Skip,
    SlowDown,
    Superseded,
    WorkerLost,
    is_failure,
)
from .core.gates import Gate, GateState, Holder, Slot, Wait
from .core.info import AttemptError, JobInfo, Progress, Status, StepInfo
from .core.job import Job, Middleware, Next
from .flows import Batch, Chain, FlowInfo, FlowNotFound, FlowRef, FlowStatus, current_batch
from .limits.acquire import Permit, acquire
from .limits.guard import Guard
from .middleware import RateLimitExceeded, Throttled
from .worker import Worker

__all__ = [
    "AttemptError",
    "Batch",
    "Bury",
    "Chain",
    "ConfigurationError",
    "DatabaseError",
    "Defer",
    "DispatchError",
    "FlowInfo",
    "FlowNotFound",
    "FlowRef",
    "FlowStatus",
    "Gate",
    "GateState",
    "Guard",
    "Holder",
    "Job",
    "JobContext",
    "JobFinished",
    "JobInfo",
    "JobNotFound",
    "JobRef",
    "JobTimeout",
    "LimitTimeout",
    "LockExpired",
    "Middleware",
    "Next",
    "NoResult",
    "PayloadError",
    "Permit",
    "Progress",
    "Queuety",
    "QueuetyError",
    "RateLimitExceeded",
    "Skip",
    "Slot",
    "SlowDown",
    "Status",
    "StepInfo",
    "Superseded",
    "Throttled",
    "Wait",
    "Worker",
    "WorkerLost",
    "acquire",
    "current_batch",
    "current_job",
    "is_failure",
    "steps",
]
