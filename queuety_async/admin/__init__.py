"""Administration: what the command line and the dashboard show and do, as a Python API."""

from .api import Admin
from .base import NotFound
from .filters import JobFilter
from .records import (
    ErrorGroup,
    ErrorPage,
    FlowSummary,
    Holder,
    JobDetail,
    JobPage,
    JobSummary,
    Limit,
    LimitPage,
    QueueInfo,
    Reach,
    SchedulePage,
    Selection,
    Tally,
    Throughput,
    WorkerInfo,
)

__all__ = [
    "Admin",
    "ErrorGroup",
    "ErrorPage",
    "FlowSummary",
    "Holder",
    "JobDetail",
    "JobFilter",
    "JobPage",
    "JobSummary",
    "Limit",
    "LimitPage",
    "NotFound",
    "QueueInfo",
    "Reach",
    "SchedulePage",
    "Selection",
    "Tally",
    "Throughput",
    "WorkerInfo",
]
