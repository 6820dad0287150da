"""Administration: what the command line and the dashboard show and do, as a Python API."""

from .api import Admin
from .base import NotFound
from .filters import JobFilter
from .limit_records import BlockedKey, BlockedPage, Estimate, Holder, Limit, LimitDetail, LimitPage, TenantWaiters
from .records import (
    ErrorGroup,
    ErrorPage,
    FlowSummary,
    JobDetail,
    JobPage,
    JobSummary,
    QueueInfo,
    Reach,
    SchedulePage,
    Selection,
    StepOutcome,
    Tally,
    Throughput,
    WorkerInfo,
)

__all__ = [
    "Admin",
    "BlockedKey",
    "BlockedPage",
    "ErrorGroup",
    "ErrorPage",
    "Estimate",
    "FlowSummary",
    "Holder",
    "JobDetail",
    "JobFilter",
    "JobPage",
    "JobSummary",
    "Limit",
    "LimitDetail",
    "LimitPage",
    "NotFound",
    "QueueInfo",
    "Reach",
    "SchedulePage",
    "Selection",
    "StepOutcome",
    "Tally",
    "TenantWaiters",
    "Throughput",
    "WorkerInfo",
]
