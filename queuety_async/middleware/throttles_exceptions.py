from __future__ import annotations

import asyncio
from datetime import timedelta
from typing import Any

from ..core.checks import exception_types, key_of, seconds_of, whole_number
from ..core.context import current_job
from ..core.errors import Bury, is_failure
from ..core.gates import Gate, Wait, shared_gate
from ..core.job import Job, Next
from .pipeline import transparent


class Throttled(Wait, RuntimeError):
    """A `ThrottlesExceptions` job arrived after too many exceptions."""


class ThrottlesExceptions:
    """After `max_attempts` exceptions, hold jobs back until `decay_minutes` pass without a new one.

    Then at most `max_attempts` jobs are let in until one succeeds. Only exceptions of the types in `on` count.
    `key` defaults to the job's name. With `spend_attempt`, a refusal is a failed attempt instead of a wait.
    """

    def __init__(
        self,
        max_attempts: int = 10,
        decay_minutes: float | timedelta = 10,
        key: str | None = None,
        *,
        on: type[BaseException] | tuple[type[BaseException], ...] = BaseException,
        spend_attempt: bool = False,
    ) -> None:
        self.max_attempts = whole_number("max_attempts", max_attempts)
        self.decay = seconds_of("decay_minutes", decay_minutes) * (1 if isinstance(decay_minutes, timedelta) else 60)
        self.key = None if key is None else key_of("key", key)
        self.on = (BaseException,) if on is BaseException else exception_types("on", on)
        self.spend_attempt = spend_attempt

    def gate(self, job: Job) -> Gate:
        return shared_gate(
            "ThrottlesExceptions", self.key or job.__job__.name, limit=self.max_attempts, decay=self.decay
        )

    @transparent
    async def handle(self, job: Job, next: Next) -> Any:
        run = current_job()
        slot = await run.take(self.gate(job))
        if not slot:
            raise Throttled(slot.gate, spend_attempt=self.spend_attempt)
        try:
            result = await next(job)
        except BaseException as error:
            # From inside, a timeout further out looks like any other cancellation.
            slot.release(count=self._counts(run.timeout_error or error))
            raise
        if run.timeout_error is None:
            slot.release(success=run.started)
        else:
            slot.release(count=self._counts(run.timeout_error))
        return result

    def _counts(self, error: BaseException) -> bool:
        if isinstance(error, Bury) and error.__cause__ is not None:
            error = error.__cause__
        return isinstance(error, self.on) and is_failure(error) and not isinstance(error, asyncio.CancelledError)
