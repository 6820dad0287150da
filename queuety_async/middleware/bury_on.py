from __future__ import annotations

from typing import Any

from ..core.checks import exception_types
from ..core.errors import Bury, deciding, failures_in
from ..core.job import Job, Next
from .pipeline import transparent


class BuryOn:
    """Bury the job at once, with no retry, when what it wraps raises one of `types`, alone or in a group."""

    def __init__(self, *types: type[BaseException]) -> None:
        self.types = exception_types("BuryOn's arguments", types)

    @transparent
    async def handle(self, job: Job, next: Next) -> Any:
        try:
            return await next(job)
        except Exception as error:
            if not isinstance(deciding(error), Bury) and (fatal := failures_in(error, self.types)):
                raise Bury(f"BuryOn: {type(fatal[0]).__name__} is not retried") from fatal[0]
            raise
