from __future__ import annotations

from typing import Any

from ..core.checks import Duration, seconds_of
from ..core.context import current_job
from ..core.errors import JobTimeout
from ..core.job import Job, Next
from .pipeline import transparent


class Timeout:
    """Cancel what it wraps after `seconds`, and raise `JobTimeout`: a failed attempt.

    If it is longer than the worker's `job_timeout`, it extends that.
    """

    def __init__(self, seconds: Duration) -> None:
        self.seconds = seconds_of("seconds", seconds)

    @transparent
    async def handle(self, job: Job, next: Next) -> Any:
        async with current_job().time_limit(self.seconds, self._error, extend=True):
            return await next(job)

    def _error(self) -> JobTimeout:
        return JobTimeout(f"the job ran past its Timeout of {self.seconds:g} s")
