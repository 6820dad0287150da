"""Parks the jobs of a backlog that meets a full gate, without giving each a task and a trip through its layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.checks import cost_of
from ..core.context import running_job
from ..core.job import Middleware, registry
from ..core.layers import layers_of
from ..core.payload import decode
from ..limits.guard import Guard
from ..limits.limiter import Limiter
from ..limits.lines import Line, line_of, merge
from ..limits.requests import Need
from .outcome import Outcome
from .run import Run

MAX_KNOWN = 10_000


class Parker:
    """It only takes jobs whose outermost layers are guards that wait, so that no other code is passed over."""

    def __init__(self, limiter: Limiter, middleware: Sequence[Middleware]) -> None:
        self._limiter = limiter
        self._middleware = middleware
        self._known: dict[tuple[object, ...], tuple[Line, Outcome]] = {}

    def line_for(self, run: Run) -> tuple[Line, Outcome] | None:
        """The line that a job would join and its outcome, or None if it has to run. Call it in the run's context."""
        running_job.set(run)
        try:
            run.job = job = decode(registry[run.name], run.payload)
            run.layers = layers = layers_of(job, self._middleware)
            guards = _leading_guards(layers)
            needs = [(wanted := guard.gate(job), cost_of(guard.cost, wanted.limit)) for guard in guards]
        except BaseException:  # The job's own run meets the same error, and fails as usual.
            return None
        gate = self._limiter.crowded_gate(needs)
        if gate is None:
            return None
        run.stopped_by = type(guards[[needed for needed, _ in needs].index(gate)]).__name__
        lane = run.name, run.queue, run.priority, run.tenant
        declared = () if len(guards) == len(layers) else run.declared_gates()
        key = lane, gate, *needs, *declared
        if key not in self._known:
            if len(self._known) >= MAX_KNOWN:
                self._known.clear()
            declared = declared or [needed for needed, _ in needs]
            self._known[key] = line_of(lane, declared, _in_order(needs), gate), Outcome("waiting", gate=gate)
        return self._known[key]


def _leading_guards(layers: Sequence[Any]) -> Sequence[Any]:
    """The guards that the job meets first, or none if one of them would do something other than make it wait."""
    for count, layer in enumerate(layers):
        if not (isinstance(layer, Guard) and layer.joins_others):
            return layers[:count]
        if not layer.waits:
            return ()
    return layers


def _in_order(needs: list[Need]) -> list[Need]:
    return sorted(merge(needs), key=lambda need: need[0].id)
