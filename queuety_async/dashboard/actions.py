"""The buttons. Each is a POST with its arguments in the URL, and leads back to its page, which says what was done."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qs

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ..admin import Admin, JobFilter, Selection
from ..admin.times import read_moment
from .query import ShownFilter, number, text
from .render import url


async def retry(admin: Admin, request: Request) -> Response:
    return await _act_on_job(admin, request, admin.retry, "retried")


async def cancel(admin: Admin, request: Request) -> Response:
    return await _act_on_job(admin, request, admin.cancel, "cancelled")


async def retry_all(admin: Admin, request: Request) -> Response:
    matching = ShownFilter.of(request).matching.to_retry()
    return await _act_on_all(request, matching, admin.retry_matching, "retried")


async def cancel_all(admin: Admin, request: Request) -> Response:
    matching = ShownFilter.of(request).matching.to_cancel()
    return await _act_on_all(request, matching, admin.cancel_matching, "cancelled")


async def retry_flow(admin: Admin, request: Request) -> Response:
    id = request.path_params["id"]
    return _back(request, "retried-flow" if await admin.retry_flow(id) else "not-retried-flow", id)


async def cancel_flow(admin: Admin, request: Request) -> Response:
    id = request.path_params["id"]
    return _back(request, "cancelled-flow" if await admin.cancel_flow(id) else "not-cancelled-flow", id)


async def pause(admin: Admin, request: Request) -> Response:
    queue = text(request, "queue") or ""
    return _back(request, "paused" if await admin.pause(queue) else "not-paused", queue)


async def resume(admin: Admin, request: Request) -> Response:
    queue = text(request, "queue") or ""
    return _back(request, "resumed" if await admin.resume(queue) else "not-resumed", queue)


async def reset_throttle(admin: Admin, request: Request) -> Response:
    key = text(request, "key") or ""
    await admin.reset_throttle(key)
    return _back(request, "reset", key)


ROUTES = {
    "/jobs/{id:int}/retry": retry,
    "/jobs/{id:int}/cancel": cancel,
    "/jobs/retry-all": retry_all,
    "/jobs/cancel-all": cancel_all,
    "/flows/{id:int}/retry": retry_flow,
    "/flows/{id:int}/cancel": cancel_flow,
    "/queues/pause": pause,
    "/queues/resume": resume,
    "/limits/reset": reset_throttle,
}


async def _act_on_job(
    admin: Admin, request: Request, action: Callable[[list[int]], Awaitable[list[int]]], done: str
) -> Response:
    id = request.path_params["id"]
    if await action([id]):
        return _back(request, done, id)
    await admin.job(id)  # It raises if the reason is that the job does not exist.
    return _back(request, f"not-{done}", id)


async def _act_on_all(
    request: Request, matching: JobFilter, action: Callable[[Selection], Awaitable[int]], done: str
) -> Response:
    count, as_of = number(request, "count"), text(request, "as_of")
    if count is None or as_of is None:
        # Nobody has been asked yet. A GET of the same address is the question.
        return RedirectResponse(f"?{request.url.query}", 303)
    taken = await action(Selection(matching, count, read_moment("as_of", as_of)))
    return _back(request, f"{done}-all" if taken == count else f"not-{done}-all", matching.describe(taken))


def _back(request: Request, done: str, subject: object) -> Response:
    """Return to the page that the button was on, which can only be one of the dashboard's own."""
    path, _, query = (text(request, "back") or "").partition("?")
    if not re.fullmatch(r"(/\w+)+", path, re.ASCII):
        path = "/"
    notice = {"done": done, "subject": str(subject)[:255]}
    return RedirectResponse(url(request, path, **parse_qs(query) | notice), 303)
