"""The buttons. Each is a POST with its arguments in the URL, and leads to a page that says what was done."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ..admin import Admin
from .pages import text
from .render import url


async def retry(admin: Admin, request: Request) -> Response:
    id = request.path_params["id"]
    return _go(request, f"/jobs/{id}", "retried" if await admin.retry([id]) else "not-retried")


async def cancel(admin: Admin, request: Request) -> Response:
    id = request.path_params["id"]
    return _go(request, f"/jobs/{id}", "cancelled" if await admin.cancel([id]) else "not-cancelled")


async def retry_buried(admin: Admin, request: Request) -> Response:
    queue, name = text(request, "queue"), text(request, "name")
    count = await admin.retry_buried(queue=queue, name=name)
    return _go(request, "/jobs", "retried-all", count=count, queue=queue, name=name)


async def cancel_flow(admin: Admin, request: Request) -> Response:
    id = request.path_params["id"]
    return _go(request, f"/flows/{id}", "cancelled-flow" if await admin.cancel_flow(id) else "not-cancelled")


async def pause(admin: Admin, request: Request) -> Response:
    await admin.pause(text(request, "queue") or "")
    return _go(request, "/", "paused", queue=text(request, "within"))


async def resume(admin: Admin, request: Request) -> Response:
    await admin.resume(text(request, "queue") or "")
    return _go(request, "/", "resumed", queue=text(request, "within"))


async def reset_throttle(admin: Admin, request: Request) -> Response:
    await admin.reset_throttle(text(request, "key") or "")
    return _go(request, "/limits", "reset")


ROUTES = {
    "/jobs/{id:int}/retry": retry,
    "/jobs/{id:int}/cancel": cancel,
    "/jobs/retry-buried": retry_buried,
    "/flows/{id:int}/cancel": cancel_flow,
    "/queues/pause": pause,
    "/queues/resume": resume,
    "/limits/reset": reset_throttle,
}


def _go(request: Request, path: str, done: str, **query: object) -> Response:
    return RedirectResponse(url(request, path, done=done, **query), 303)
