from __future__ import annotations

from typing import Any

from ..core.checks import exception_types
from ..core.errors import Bury, is_failure
from ..core.job import Job, Next
from .pipeline import transparent


class BuryOn:
    """Bury the job at once, with no retry, when what it wraps raises one of `types`."""

    def __init__(self, *types: type[BaseException]) -> None:
        self.types = exception_types("BuryOn's arguments", types)

    @transparent
    async def handle(self, job: Job, next: Next) -> Any:
        try:
            return await next(job)
        except Exception as error:
            if isinstance(error, self.types) and is_failure(error) and not isinstance(error, Bury):
                raise Bury(f"BuryOn: {type(error).__name__} is not retried") from error
            raise
