"""Who may see the dashboard, and which requests may act."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable
from copy import copy
from urllib.parse import unquote, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

Authorize = Callable[[Request], bool | Response | Awaitable[bool | Response]]


class Guard:
    """Stands before every route, static files included."""

    def __init__(self, app: ASGIApp, authorize: Authorize) -> None:
        self._app = app
        self._authorize = authorize

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        read_already: list[Message] = []

        async def read_and_keep() -> Message:
            read_already.append(await receive())
            return read_already[-1]

        async def read_again() -> Message:
            """If `authorize` has read a form, the action still gets its fields."""
            return read_already.pop(0) if read_already else await receive()

        refusal = await self._check(Request(scope, read_and_keep)) if scope["type"] == "http" else None
        scope["queuety.permissions"] = Permissions(self._authorize, scope)
        await (refusal or self._app)(scope, read_again, send)

    async def _check(self, request: Request) -> Response | None:
        refusal = await _refusal(self._authorize, request)
        if request.method in ("GET", "HEAD"):
            return refusal
        if refusal is None and _is_cross_site(request):
            return PlainTextResponse("This request came from another site. Use the dashboard's own buttons.", 403)
        if refusal is not None and refusal.status_code in (307, 308):
            # These two would make the browser repeat the POST at the login page.
            refusal = copy(refusal)
            refusal.status_code = 303
        return refusal


class Permissions:
    """Tells a page which buttons its visitor can use, by asking `authorize` about the POST that each would send."""

    def __init__(self, authorize: Authorize, scope: Scope) -> None:
        self._authorize = authorize
        self._scope = dict(scope)
        self._answers: dict[str, bool] = {}

    async def may_post(self, url: str) -> bool:
        """Buttons that differ only in their job, flow, queue or key share one answer."""
        _, _, path, query, _ = urlsplit(url)
        kind = re.sub(r"/\d+/", "/", path)
        if kind not in self._answers:
            post = {"method": "POST", "path": unquote(path), "raw_path": path.encode(), "query_string": query.encode()}
            self._answers[kind] = await _refusal(self._authorize, Request(self._scope | post, _empty_body)) is None
        return self._answers[kind]


async def _refusal(authorize: Authorize, request: Request) -> Response | None:
    """What to answer in place of the request, or None if it is allowed."""
    try:
        verdict = await run_in_threadpool(authorize, request)
        if inspect.isawaitable(verdict):
            verdict = await verdict
    except HTTPException as error:
        return PlainTextResponse(str(error.detail), error.status_code, error.headers)
    if isinstance(verdict, Response):
        return verdict
    if verdict is not True:  # Not merely truthy: frameworks' anonymous users are.
        return PlainTextResponse("You are not allowed to do this.", 403)
    return None


async def _empty_body() -> Message:
    return {"type": "http.request"}


def _is_cross_site(request: Request) -> bool:
    """Browsers send one of these headers with every POST, and pages cannot forge them."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
