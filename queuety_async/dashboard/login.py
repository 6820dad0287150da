"""The standalone server's check of its token."""

from __future__ import annotations

import hmac
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A browser that has signed in keeps the dashboard's path in its storage, which no other port can read.
# The script sends such a browser from a plain address, such as /jobs, to the same page under that path.
_REFUSAL = """<!doctype html>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Queuety</title>
<p id="problem">This needs a token. Open the URL that <code>queuety-async dashboard</code> printed.</p>
<script>
  const prefix = localStorage.queuetyPrefix, page = location.pathname.replace(/^\\/[0-9a-f]{24}/, "");
  const isUntried = prefix && !location.pathname.startsWith(prefix);
  if (isUntried) location.replace(prefix + page + location.search);
</script>
"""


class TokenLogin:
    """Lets in a request that has the token in its URL, and gives the browser a cookie for the requests that follow.

    Browsers send a host's cookies to all of its ports, but only under the cookie's path. So the dashboard is served
    under a path that other servers cannot guess. The path and the cookie both derive from the token: neither
    reveals it or the other, and dashboards with different tokens keep different cookies.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token
        self._prefix = "/" + _derive(token, "path")
        self._cookie_name = "queuety_" + _derive(token, "cookie name")
        self._cookie_value = _derive(token, "cookie value")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        page = scope["path"].removeprefix(self._prefix)
        mounted = {**scope, "root_path": self._prefix, "path": self._prefix + page}
        if _matches(request.query_params.get("token"), self._token):
            await self._app(mounted, receive, self._setting_cookie(send, is_secure=scope["scheme"] == "https"))
        elif _matches(request.cookies.get(self._cookie_name), self._cookie_value):
            await self._app(mounted, receive, send)
        else:
            await HTMLResponse(_REFUSAL, 403, {"Referrer-Policy": "same-origin"})(scope, receive, send)

    def _setting_cookie(self, send: Send, *, is_secure: bool) -> Send:
        cookie = f"{self._cookie_name}={self._cookie_value}; Path={self._prefix}; HttpOnly; SameSite=Lax"

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("set-cookie", f"{cookie}; Secure" if is_secure else cookie)
            await send(message)

        return send_with_cookie


def _derive(token: str, purpose: str) -> str:
    return hmac.new(token.encode(), purpose.encode(), "sha256").hexdigest()[:24]


def _matches(given: str | None, secret: str) -> bool:
    return given is not None and secrets.compare_digest(given.encode(), secret.encode())
