"""An httpx transport that puts every request of a client through guards. It needs the `httpx` extra."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from time import monotonic
from typing import cast

import httpx

from .core.checks import Duration, priority_of, seconds_of, whole_number
from .core.context import App, current_app
from .core.errors import LimitTimeout
from .core.gates import Wait
from .limits.acquire import Permit, check_guards
from .limits.guard import Guard

PERMIT = "queuety_permit"
"""`response.extensions[PERMIT]` is the request's `Permit`, with which to settle its cost."""

GuardsFor = Callable[[httpx.Request], Sequence[Guard]]


class GuardedTransport(httpx.AsyncBaseTransport):
    """Sends each request through `transport` once it has passed `guards`, as a block of `acquire` would.

    In place of guards, give one function that returns them for a request; if it returns none, the request goes at once.
    Guards see a 429 or a 5xx as an `httpx.HTTPStatusError`, and the client gets the response as usual. Slots are held
    until the response is closed.

    If a guard takes a 429 or a 503 as a request to slow down, the request waits its turn and is sent again, up to
    `resends` times, unless its body is a stream. `timeout` bounds all of a request's waiting, in seconds: past it, the
    client gets the last refusal, or `LimitTimeout` if nothing was sent. `app` is needed only if several are open.
    """

    def __init__(
        self,
        *guards: Guard | GuardsFor,
        transport: httpx.AsyncBaseTransport | None = None,
        timeout: Duration | None = None,
        priority: int = 0,
        resends: int = 5,
        app: App | None = None,
    ) -> None:
        if len(guards) == 1 and callable(guards[0]) and not isinstance(guards[0], Guard | type):
            self._guards_for: GuardsFor = guards[0]
        else:
            fixed = cast(Sequence[Guard], guards)
            check_guards(fixed)
            self._guards_for = lambda _: fixed
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise TypeError(f"transport must be an async one, such as httpx.AsyncHTTPTransport(), not {transport!r}")
        self._timeout = None if timeout is None else seconds_of("timeout", timeout, allow_zero=True)
        self._priority = priority_of(priority)
        self._resends = whole_number("resends", resends, 0)
        self._app = app
        self._transport = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        guards = self._guards_for(request)
        if not guards:
            return await self._transport.handle_async_request(request)
        began = monotonic()
        resends = self._resends if isinstance(request.stream, httpx.ByteStream) else 0
        response, may_resend = await self._send(request, await self._acquire(guards, began))
        while may_resend and resends:
            resends -= 1
            try:
                permit = await self._acquire(guards, began)
            except LimitTimeout:
                break
            response, may_resend = await self._send(request, permit)
        return response

    async def __aenter__(self) -> GuardedTransport:
        await self._transport.__aenter__()
        return self

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _acquire(self, guards: Sequence[Guard], began: float) -> Permit:
        timeout = self._timeout and max(round(self._timeout - (monotonic() - began), 3), 0)
        permit: Permit = (self._app or current_app()).acquire(*guards, timeout=timeout, priority=self._priority)
        return await permit.__aenter__()

    async def _send(self, request: httpx.Request, permit: Permit) -> tuple[httpx.Response, bool]:
        """Returns the response, and whether to send the request again.

        An SDK would wrap a deferral in an error of its own, so none is raised here.
        """
        try:
            response = await self._transport.handle_async_request(request)
            response.extensions[PERMIT] = permit
            if response.status_code != 429 and not response.is_server_error:
                if response.is_closed:
                    await permit.leave(None)
                else:
                    response.stream = _GuardedStream(cast(httpx.AsyncByteStream, response.stream), permit)
                return response, False
        except BaseException as error:
            if not permit.is_over:
                await permit.leave(error, may_defer=False)
            raise
        # The guards hear of a refusal before its body is read, so that other requests are held as soon as can be.
        failure = httpx.HTTPStatusError(
            f"the server answered {response.status_code}", request=request, response=response
        )
        try:
            deferral = await permit.leave(failure, may_defer=False)
            may_resend = isinstance(deferral, Wait)
            if may_resend and not response.is_closed:
                await _buffer(response)
        except BaseException:
            await response.aclose()
            raise
        return response, may_resend


async def _buffer(response: httpx.Response) -> None:
    """Free a response's connection, and leave its body to be read as if it had not been."""
    stream = cast(httpx.AsyncByteStream, response.stream)
    body = b"".join([chunk async for chunk in stream])
    await stream.aclose()
    response.stream = httpx.ByteStream(body)


class _GuardedStream(httpx.AsyncByteStream):
    """A body that ends its permit when it fails or is closed."""

    def __init__(self, stream: httpx.AsyncByteStream, permit: Permit) -> None:
        self._stream = stream
        self._permit = permit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except (Exception, asyncio.CancelledError) as error:
            await self._leave(error)
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._leave(None)

    async def _leave(self, error: BaseException | None) -> None:
        if not self._permit.is_over:
            await self._permit.leave(error, may_defer=False)
