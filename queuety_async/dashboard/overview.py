"""The first page: every queue's state and counts, and the chart of their throughput."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from math import ceil

from starlette.requests import Request
from starlette.responses import Response

from ..admin import Admin, NotFound, QueueInfo, Throughput
from ..core.info import Status
from .query import number, offset_of, text
from .render import render
from .search import PAGE

# The seconds that the chart offers to reach back, and into how many parts its labels divide each.
SPANS = {60: 6, 300: 5, 900: 5, 3600: 6, 86_400: 6, 7 * 86_400: 7}


@dataclass(frozen=True)
class Chart:
    """Short steps are drawn as jobs a second. Long ones are drawn as they are, since the last is only partly over."""

    steps: list[Throughput]

    @property
    def step(self) -> int:
        return self.steps[0].seconds

    @property
    def span(self) -> int:
        return self.step * len(self.steps)

    @property
    def parts(self) -> int:
        return SPANS.get(self.span, 5)

    @property
    def is_rate(self) -> bool:
        return self.step < 60

    def end_of(self, step: Throughput) -> datetime:
        return step.at + timedelta(seconds=self.step)

    def height(self, step: Throughput, series: str) -> float:
        return float(getattr(step, series)) / (self.step if self.is_rate else 1)

    def top(self, series: str) -> int:
        """A round number that is not far above the tallest bar, and whose half is whole unless it is a rate."""
        most = max(self.height(step, series) for step in self.steps)
        unit: int = 10 ** (len(str(ceil(most))) - 1)
        tops = (unit * n for n in (1, 2, 3, 4, 6, 8, 10))
        return next(top for top in tops if top >= most and (self.is_rate or top % 2 == 0))


async def overview(admin: Admin, request: Request) -> Response:
    queue, span, offset = text(request, "queue"), number(request, "span") or 300, offset_of(request)
    queues = _only(queue, await admin.queues())
    return await render(
        request,
        "overview",
        queue=queue,
        queues=queues,
        totals={status: sum(each.counts[status] for each in queues) for status in Status},
        has_workers=any(worker.alive for worker in await admin.workers()),
        blocked=0 if queue else (await admin.blocked_keys(limit=1)).total,
        chart=Chart(await admin.throughput(span, queue=queue)),
        span=span,
        spans=SPANS,
        offset=offset,
        size=PAGE,
    )


def _only(queue: str | None, queues: list[QueueInfo]) -> list[QueueInfo]:
    chosen = [each for each in queues if queue in (None, each.name)]
    if queue is not None and not chosen:
        raise NotFound(f"there is no queue {queue!r}: no job or worker names it")
    return chosen
