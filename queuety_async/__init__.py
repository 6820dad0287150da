"""An asyncio job queue on PostgreSQL, with rate limits, throttles and locks that hold across workers."""

from .app import Queuety
from .context import JobContext, current_job
from .errors import (
    Bury,
    ConfigurationError,
    DatabaseError,
    Defer,
    DispatchError,
    JobNotFound,
    JobTimeout,
    LockExpired,
    NoResult,
    PayloadError,
    QueuetyError,
    Skip,
    Superseded,
    WorkerLost,
    is_failure,
)
from .flows import Batch, Chain, FlowInfo, FlowNotFound, FlowRef, FlowStatus, current_batch
from .gates import Gate, Slot, Wait
from .info import AttemptError, JobInfo, Progress, Status
from .job import Job, Middleware, Next
from .middleware import RateLimitExceeded, Throttled
from .ref import JobRef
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
    "Job",
    "JobContext",
    "JobInfo",
    "JobNotFound",
    "JobRef",
    "JobTimeout",
    "LockExpired",
    "Middleware",
    "Next",
    "NoResult",
    "PayloadError",
    "Progress",
    "Queuety",
    "QueuetyError",
    "RateLimitExceeded",
    "Skip",
    "Slot",
    "Status",
    "Superseded",
    "Throttled",
    "Wait",
    "Worker",
    "WorkerLost",
    "current_batch",
    "current_job",
    "is_failure",
]
