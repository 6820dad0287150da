"""The pages. Each asks `Admin`, and hands the answer to the template of the same name."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..admin import Admin
from .limits import blocked, limit, limits
from .overview import overview
from .query import number, text
from .render import HEADERS, render
from .search import PAGE, errors, jobs, question, with_form

Page = Callable[[Admin, Request], Awaitable[Response]]


async def job(admin: Admin, request: Request) -> Response:
    detail = await admin.job(request.path_params["id"])
    return await render(request, "job", detail=detail, job=detail.info)


async def job_value(field: str, admin: Admin, request: Request) -> Response:
    """A payload or a result in full, for one that is too long for the job's page."""
    detail = await admin.job(request.path_params["id"])
    return JSONResponse(getattr(detail.info, field), headers=HEADERS)


async def children(admin: Admin, request: Request) -> Response:
    id, after = request.path_params["id"], number(request, "after") or 0
    step, status = text(request, "step"), text(request, "status")
    page = await admin.children(id, step=step, status=status, after=after, limit=PAGE)
    parent = next(iter(await admin.summaries([id])), None) or (await admin.job(id)).info
    return await render(request, "children", parent=parent, page=page, step=step, status=status, after=after)


async def workers(admin: Admin, request: Request) -> Response:
    return await render(request, "workers", workers=await admin.workers())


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
    after, search, troubled = text(request, "after"), text(request, "search") or "", text(request, "troubled")
    return await render(
        request,
        "schedules",
        page=await admin.schedule_page(after=after, limit=PAGE, search=search, troubled=bool(troubled)),
        troubled_count=await admin.troubled_schedules(),
        has_workers=any(worker.alive for worker in await admin.workers()),
        after=after,
        search=search,
        troubled=troubled,
    )


ROUTES: dict[str, Page] = {
    "/": overview,
    "/jobs": partial(with_form, "/jobs", jobs),
    "/jobs/{id:int}": job,
    "/jobs/{id:int}/payload": partial(job_value, "payload"),
    "/jobs/{id:int}/result": partial(job_value, "result"),
    "/jobs/{id:int}/children": children,
    "/jobs/retry-all": partial(question, "Retry", Admin.select_to_retry),
    "/jobs/cancel-all": partial(question, "Cancel", Admin.select_to_cancel),
    "/errors": partial(with_form, "/errors", errors),
    "/workers": workers,
    "/limits": limits,
    "/limit": limit,
    "/blocked": blocked,
    "/flows": flows,
    "/flows/{id:int}": flow,
    "/schedules": schedules,
}
