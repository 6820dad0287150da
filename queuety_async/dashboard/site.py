"""`Dashboard`: the routes, and what is answered when one fails."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from ..admin import Admin
from ..app import Queuety
from ..core.errors import DatabaseError, QueuetyError
from . import actions, pages
from .access import Authorize, Guard
from .render import render

PAGE_TIMEOUT = 8.0


class Dashboard:
    """An ASGI app to mount under any prefix. `app` must be open while it serves.

    `authorize(request)`, plain or async, is asked about every request. It returns True to allow it, or a
    Starlette response to send instead, such as a redirect to a login page. Anything else is a refusal.
    It is also asked about the POSTs that a page's buttons would send, and refused buttons are left out.
    """

    def __init__(self, app: Queuety, *, authorize: Authorize) -> None:
        if not callable(authorize):
            raise TypeError(f"authorize must be a function of the request that returns True, not {authorize!r}")
        admin = Admin(app, polling=True)
        routes = [
            *(Route(path, partial(_in_time, page, admin)) for path, page in pages.ROUTES.items()),
            *(Route(path, partial(action, admin), methods=["POST"]) for path, action in actions.ROUTES.items()),
            Mount("/static", _StaticFiles(packages=[("queuety_async.dashboard", "static")])),
        ]
        # Not a Starlette app, so that in `authorize`, `request.app` and `url_for` are still the host's.
        router = Router(routes, default=_no_such_page)
        explained = dict.fromkeys([HTTPException, QueuetyError, ValueError], _explain)
        self._site = Guard(ExceptionMiddleware(router, explained), authorize)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Mounts further in, such as the static files', change `root_path`.
        await self._site({**scope, "queuety.prefix": scope.get("root_path", "")}, receive, send)


class _StaticFiles(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"  # After an upgrade, an old script would not fit the new pages.
        return response


async def _in_time(page: pages.Page, admin: Admin, request: Request) -> Response:
    """Give up on a page while its reader is still there. This also frees the connection that hangs."""
    try:
        async with asyncio.timeout(PAGE_TIMEOUT):
            return await page(admin, request)
    except TimeoutError:
        raise DatabaseError(f"the database did not answer in {PAGE_TIMEOUT:g} s") from None


async def _no_such_page(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404, "there is no such page")


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case LookupError():
            status, message = 404, str(error)
        case ValueError():
            status, message = 400, str(error)
        case _:
            status, message = 503, str(error)
    if request.method == "POST" and isinstance(error, DatabaseError) and error.may_have_committed:
        message += ". Check whether the action was done."
    may_pass = status == 503 and request.method == "GET"
    response = await render(request, "problem", status=status, message=message, may_pass=may_pass)
    response.status_code = status
    response.headers.update(getattr(error, "headers", None) or {})
    return response
