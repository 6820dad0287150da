"""Makes the rows of a job's children."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any, cast

import msgspec

from ..client.rows import NO_OPTIONS, Columns, Row, Settings
from ..core.gates import Gate
from ..limits.guard import Guard
from ..worker.run import Run
from .locks import exclusive_gates


def columns_of(jobs: list[Any], parent: Run) -> Columns:
    """Raises what a dispatch does, and `ValueError` for a child that could never start."""

    @cache
    def with_tenant(settings: Settings) -> Settings:
        return msgspec.structs.replace(settings, tenant=settings.tenant or parent.tenant)

    origin = cast(Any, parent.app).origin()
    rows = [NO_OPTIONS.row(job, origin) for job in jobs]
    if locks := exclusive_gates(parent):
        for job in jobs:
            if shared := next((gate for gate in _gates_of(job) if gate.id in locks), None):
                raise ValueError(
                    f"the child {type(job).__qualname__} needs a lock that its parent keeps while it waits, so each "
                    f"would wait for the other: {shared}"
                )
    return Columns.of([Row(with_tenant(row.settings), row.payload) for row in rows] if parent.tenant else rows)


def _gates_of(job: Any) -> list[Gate]:
    with suppress(Exception):  # Its middleware may need what only its own run has.
        return [layer.gate(job) for layer in job.middleware() if isinstance(layer, Guard)]
    return []
