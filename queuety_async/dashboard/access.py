"""Who may see the dashboard, and which requests may act."""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Awaitable, Callable

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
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
        refusal = await self._check(Request(scope, receive)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    async def _check(self, request: Request) -> Response | None:
        try:
            verdict = await run_in_threadpool(self._authorize, request)
            if inspect.isawaitable(verdict):
                verdict = await verdict
        except HTTPException as error:
            return PlainTextResponse(str(error.detail), error.status_code, error.headers)
        if isinstance(verdict, Response):
            return verdict
        if verdict is not True:  # Not merely truthy: frameworks' anonymous users are.
            return PlainTextResponse("You are not allowed to do this.", 403)
        if request.method not in ("GET", "HEAD") and _is_cross_site(request):
            return PlainTextResponse("This request came from another site. Use the dashboard's own buttons.", 403)
        return None


def _is_cross_site(request: Request) -> bool:
    """Browsers send one of these headers with every POST, and pages cannot forge them."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


class Token:
    """The standalone server's check. The token comes in the URL once, and in a cookie from then on."""

    def __init__(self, value: str, port: int) -> None:
        self._value = value
        self._cookie = f"queuety_token_{port}"  # Browsers share a host's cookies among its ports.

    def authorize(self, request: Request) -> bool | Response:
        if self._matches(request.query_params.get("token")) or self._matches(request.cookies.get(self._cookie)):
            return True
        return PlainTextResponse("This needs a token. Open the URL that `queuety-async dashboard` printed.", 403)

    def remembered_by(self, app: ASGIApp) -> ASGIApp:
        async def set_cookie(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_with_cookie(message: Message) -> None:
                if message["type"] == "http.response.start":
                    secure = "; Secure" if scope["scheme"] == "https" else ""
                    cookie = f"{self._cookie}={self._value}; Path=/; HttpOnly; SameSite=Lax{secure}"
                    MutableHeaders(scope=message).append("set-cookie", cookie)
                await send(message)

            in_url = scope["type"] == "http" and self._matches(Request(scope).query_params.get("token"))
            await app(scope, receive, send_with_cookie if in_url else send)

        return set_cookie

    def _matches(self, given: str | None) -> bool:
        return given is not None and secrets.compare_digest(given.encode(), self._value.encode())
