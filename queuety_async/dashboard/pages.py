"""The pages. Each asks `Admin`, and hands the answer to the template of the same name."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from math import ceil

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..admin import Admin, NotFound, QueueInfo
from ..core.info import Status
from .query import number, offset_of, text
from .queues import queue_rows
from .render import HEADERS, render
from .search import PAGE, errors, jobs, question, with_form

SPANS = (60, 300, 900)

Page = Callable[[Admin, Request], Awaitable[Response]]


async def overview(admin: Admin, request: Request) -> Response:
    queue, span, offset = text(request, "queue"), number(request, "span") or 300, offset_of(request)
    queues = _only(queue, await admin.queues())
    alive = [worker for worker in await admin.workers() if worker.alive]
    steps = await admin.throughput(span, queue=queue)
    return await render(
        request,
        "overview",
        queue=queue,
        queues=queues,
        totals=_totals(queues),
        rows=await queue_rows(admin, queues[offset : offset + PAGE], alive),
        workers=alive,
        steps=steps,
        finished_top=_axis_top(max(step.finished for step in steps) / 5),
        failed_top=_axis_top(max(step.failed for step in steps) / 5),
        span=span,
        spans=SPANS,
        offset=offset,
        size=PAGE,
    )


async def job(admin: Admin, request: Request) -> Response:
    detail = await admin.job(request.path_params["id"])
    return await render(request, "job", detail=detail, job=detail.info)


async def job_value(field: str, admin: Admin, request: Request) -> Response:
    """A payload or a result in full, for one that is too long for the job's page."""
    detail = await admin.job(request.path_params["id"])
    return JSONResponse(getattr(detail.info, field), headers=HEADERS)


async def workers(admin: Admin, request: Request) -> Response:
    return await render(request, "workers", workers=await admin.workers())


async def limits(admin: Admin, request: Request) -> Response:
    search, offset = text(request, "search") or "", offset_of(request)
    page = await admin.limits(search=search, limit=PAGE, offset=offset)
    return await render(request, "limits", page=page, search=search, offset=offset, size=PAGE)


async def flows(admin: Admin, request: Request) -> Response:
    before = number(request, "before")
    found = await admin.flows(before=before, limit=PAGE + 1)
    older = found[PAGE - 1].id if len(found) > PAGE else None
    return await render(request, "flows", flows=found[:PAGE], before=before, older=older)


async def flow(admin: Admin, request: Request) -> Response:
    id, after = request.path_params["id"], number(request, "after") or 0
    info, page = await admin.flow(id), await admin.flow_jobs(id, after=after, limit=PAGE)
    roles = {job: role for role, job in info.callbacks.items()}
    callbacks = await admin.summaries(roles)
    return await render(request, "flow", flow=info, page=page, after=after, callbacks=callbacks, roles=roles)


async def schedules(admin: Admin, request: Request) -> Response:
    after = text(request, "after")
    return await render(request, "schedules", page=await admin.schedule_page(after=after, limit=PAGE), after=after)


ROUTES: dict[str, Page] = {
    "/": overview,
    "/jobs": partial(with_form, "/jobs", jobs),
    "/jobs/{id:int}": job,
    "/jobs/{id:int}/payload": partial(job_value, "payload"),
    "/jobs/{id:int}/result": partial(job_value, "result"),
    "/jobs/retry-all": partial(question, "Retry", Admin.select_to_retry),
    "/jobs/cancel-all": partial(question, "Cancel", Admin.select_to_cancel),
    "/errors": partial(with_form, "/errors", errors),
    "/workers": workers,
    "/limits": limits,
    "/flows": flows,
    "/flows/{id:int}": flow,
    "/schedules": schedules,
}


def _only(queue: str | None, queues: list[QueueInfo]) -> list[QueueInfo]:
    chosen = [each for each in queues if queue in (None, each.name)]
    if queue is not None and not chosen:
        raise NotFound(f"there is no queue {queue!r}: no job or worker names it")
    return chosen


def _totals(queues: list[QueueInfo]) -> dict[str, int]:
    return {status: sum(queue.counts[status] for queue in queues) for status in Status}


def _axis_top(most: float) -> int:
    """A round number, at least 1, that is not far above `most`."""
    unit: int = 10 ** (len(str(ceil(most))) - 1)
    return next(unit * n for n in (1, 2, 3, 4, 6, 8, 10) if unit * n >= most)
