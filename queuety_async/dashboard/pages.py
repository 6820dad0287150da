"""The pages. Each asks `Admin`, and hands the answer to the template of the same name."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from math import ceil

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response

from ..admin import Admin, NotFound, QueueInfo
from ..core.checks import MAX_COUNT, whole_number
from ..core.info import Status
from .queues import queue_rows
from .render import HEADERS, render, url

PAGE = 50
SPANS = (60, 300, 900)

Page = Callable[[Admin, Request], Awaitable[Response]]


async def overview(admin: Admin, request: Request) -> Response:
    queue, span, offset = text(request, "queue"), number(request, "span") or 300, _offset(request)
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


async def jobs(admin: Admin, request: Request) -> Response:
    status, queue, name = text(request, "status"), text(request, "queue"), text(request, "name")
    if name and name.startswith("#") and name[1:].isdecimal():
        return RedirectResponse(url(request, f"/jobs/{int(name[1:])}"), 303)
    before = number(request, "before")
    page = await admin.jobs(status=status, queue=queue, name=name, before=before, limit=PAGE)
    queues = await admin.queues()
    totals = _totals([each for each in queues if queue in (None, each.name)])
    return await render(
        request, "jobs", page=page, status=status, queue=queue, name=name, before=before, queues=queues, totals=totals
    )


async def job(admin: Admin, request: Request) -> Response:
    detail = await admin.job(request.path_params["id"])
    return await render(request, "job", detail=detail, job=detail.info)


async def job_value(field: str, admin: Admin, request: Request) -> Response:
    """A payload or a result in full, for one that is too long for the job's page."""
    detail = await admin.job(request.path_params["id"])
    return JSONResponse(getattr(detail.info, field), headers=HEADERS)


async def retry_buried_question(admin: Admin, request: Request) -> Response:
    """What "Retry all" asks before it acts. Counting is costly, so it is not part of the page that refreshes."""
    queue, name = text(request, "queue"), text(request, "name")
    count = await admin.count(status=Status.BURIED, queue=queue, name=name)
    named = f"named “{name}”" if name else "of every name"
    within = f"in the queue “{queue}”" if queue else "in every queue"
    question = f"Retry {count:,} buried {'job' if count == 1 else 'jobs'} {named}, {within}?"
    return PlainTextResponse(question, headers=HEADERS)


async def workers(admin: Admin, request: Request) -> Response:
    return await render(request, "workers", workers=await admin.workers())


async def limits(admin: Admin, request: Request) -> Response:
    search, offset = text(request, "search") or "", _offset(request)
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
    return await render(request, "flow", flow=info, page=page, after=after)


async def schedules(admin: Admin, request: Request) -> Response:
    after = text(request, "after")
    return await render(request, "schedules", page=await admin.schedule_page(after=after, limit=PAGE), after=after)


ROUTES: dict[str, Page] = {
    "/": overview,
    "/jobs": jobs,
    "/jobs/{id:int}": job,
    "/jobs/{id:int}/payload": partial(job_value, "payload"),
    "/jobs/{id:int}/result": partial(job_value, "result"),
    "/jobs/retry-buried": retry_buried_question,
    "/workers": workers,
    "/limits": limits,
    "/flows": flows,
    "/flows/{id:int}": flow,
    "/schedules": schedules,
}


def text(request: Request, name: str) -> str | None:
    return request.query_params.get(name) or None


def number(request: Request, name: str) -> int | None:
    value = text(request, name)
    if value is not None and not value.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return None if value is None else int(value)


def _offset(request: Request) -> int:
    return whole_number("offset", number(request, "offset") or 0, 0, MAX_COUNT)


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
