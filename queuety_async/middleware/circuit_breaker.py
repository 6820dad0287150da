from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ..core.checks import Duration, exception_types, key_of, seconds_of
from ..core.errors import Bury, ExcusedFailure, deciding, failures_in
from ..core.gates import Gate, GateState, Holder, Slot
from ..core.job import Job
from ..limits.guard import Guard, Scope

# A job that has been excused this many failures spends attempts on the rest even in an outage, so that it ends.
MAX_FREE_FAILURES = 10
# The first failures of an outage come before the breaker can know of it. Each waits this long for more news.
VERDICT_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2)
# After a healthy spell, the share of failures is slow to rise. This many in a row are already an outage.
OUTAGE_STREAK = 10


class CircuitBreaker(Guard):
    """Hold jobs back while `failure_rate` or more of the recent calls fail, given at least `min_calls` of them.

    Calls fade over `window` seconds, and only exceptions of the types in `on` are failures. While it is open, single
    probes go at growing intervals, up to half of `window`; after one succeeds, each success lets one more job run at
    a time. A failure during an outage spends no attempt. A `Bury` blames the job and not the API, so it is no failure.
    `key` defaults to the job's name.
    """

    def __init__(
        self,
        key: str | None = None,
        failure_rate: float = 0.5,
        min_calls: int = 10,
        window: Duration = 60,
        on: type[BaseException] | tuple[type[BaseException], ...] = Exception,
    ) -> None:
        self.key = None if key is None else key_of("key", key)
        self.failure_rate = failure_rate
        self.min_calls = min_calls
        self.window = seconds_of("window", window)
        self.on = exception_types("on", on)
        self._gate_for("checked now")

    def gate(self, job: Job | None) -> Gate:
        return self._gate_for(self.key_for(job))

    def _gate_for(self, key: str) -> Gate:
        return Gate.cached(
            "CircuitBreaker", key, window=self.window, failure_rate=self.failure_rate, min_calls=self.min_calls
        )

    def admitted(self, slot: Slot, holder: Holder) -> Scope:
        return self._watch(slot, holder)

    @asynccontextmanager
    async def _watch(self, slot: Slot, holder: Holder) -> AsyncIterator[None]:
        try:
            yield
        except BaseException as error:
            # From inside, a timeout further out looks like any other cancellation.
            if holder.started and self._is_failure(holder.timeout_error or error):
                holder.report(slot.gate, success=False)
                slot.release()
                try:
                    if isinstance(error, Exception) and not holder.timeout_error:
                        await self._defer_in_outage(slot.gate, holder, error)
                finally:
                    # A timeout would replace any deferral that was raised here, so the verdict comes after it.
                    if holder.timeout_error:
                        holder.on_failure(partial(self._defer_in_outage, slot.gate, holder))
            raise
        if holder.started:
            holder.report(slot.gate, success=True)

    def _is_failure(self, error: BaseException) -> bool:
        return bool(failures_in(error, self.on)) and not isinstance(deciding(error), Bury)

    def _is_outage(self, state: GateState) -> bool:
        return bool(state.closed_for) or state.failures_in_a_row >= max(OUTAGE_STREAK, self.min_calls)

    async def _defer_in_outage(self, gate: Gate, holder: Holder, error: BaseException) -> None:
        """The job is put off for longer than the breaker is, so that the next probe is another job if there is one."""
        excused = holder.excused_failures
        if excused >= MAX_FREE_FAILURES or not holder.can_retry or isinstance(deciding(error), Bury):
            return
        state = await holder.look(gate)
        for pause in VERDICT_PAUSES:
            if self._is_outage(state) or not state.failures_in_a_row:
                break
            await asyncio.sleep(pause)
            state = await holder.look(gate)
        if state.closed_for:
            raise ExcusedFailure(1.5 * state.closed_for, f"{gate} is open, after {type(error).__name__}") from error
        if self._is_outage(state):
            reason = f"{gate} has seen {state.failures_in_a_row} failures in a row, such as {type(error).__name__}"
            raise ExcusedFailure(min(2**excused, self.window / 2), reason) from error
