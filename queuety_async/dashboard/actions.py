"""The buttons. Each is a POST with its arguments in the URL, and leads back to its page, which says what was done."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ..admin import Admin
from .pages import text
from .render import url


async def retry(admin: Admin, request: Request) -> Response:
    return await _act_on_job(admin, request, admin.retry, "retried")


async def cancel(admin: Admin, request: Request) -> Response:
    return await _act_on_job(admin, request, admin.cancel, "cancelled")


async def retry_buried(admin: Admin, request: Request) -> Response:
    count = await admin.retry_buried(queue=text(request, "queue"), name=text(request, "name"))
    return _back(request, "retried-all", f"{count:,}")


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
    "/jobs/retry-buried": retry_buried,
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


def _back(request: Request, done: str, subject: object) -> Response:
    """Return to the page that the button was on, which can only be one of the dashboard's own."""
    path, _, query = (text(request, "back") or "").partition("?")
    if not re.fullmatch(r"(/\w+)+", path, re.ASCII):
        path = "/"
    notice = {"done": done, "subject": str(subject)[:255]}
    return RedirectResponse(url(request, path, **dict(parse_qsl(query)) | notice), 303)
