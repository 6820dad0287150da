"""Administration: what the command line and the dashboard show and do, as a Python API."""

from .api import Admin
from .base import NotFound
from .records import (
    Holder,
    JobDetail,
    JobPage,
    JobSummary,
    Limit,
    LimitPage,
    QueueInfo,
    SchedulePage,
    Throughput,
    WorkerInfo,
)

__all__ = [
    "Admin",
    "Holder",
    "JobDetail",
    "JobPage",
    "JobSummary",
    "Limit",
    "LimitPage",
    "NotFound",
    "QueueInfo",
    "SchedulePage",
    "Throughput",
    "WorkerInfo",
]
