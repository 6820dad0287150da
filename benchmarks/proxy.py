"""A proxy that puts the database at a distance."""

import asyncio
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from selectors import SelectSelector
from urllib.parse import parse_qsl, urlencode, urlsplit

from .harness import Parent, child

#: Bytes that fall due within this many seconds are sent together. A timer is late by about as much.
SLACK = 0.0001


@asynccontextmanager
async def distant(dsn: str, round_trip: float) -> AsyncIterator[str]:
    """Yield a DSN for the same database, `round_trip` seconds further away. For 0, that is `dsn` itself."""
    if not round_trip:
        yield dsn
        return
    url = urlsplit(dsn)
    query = dict(parse_qsl(url.query))
    host, port = query.pop("host", url.hostname or "localhost"), int(query.pop("port", url.port or 5432))
    user = "".join(url.netloc.rpartition("@")[:2])
    async with child(_proxy, host, port, round_trip / 2) as proxy:
        yield url._replace(netloc=f"{user}127.0.0.1:{await proxy.receive()}", query=urlencode(query)).geturl()


class Side(asyncio.Protocol):
    """One of a connection's two sockets. Each byte leaves by the other `delay` seconds after it arrived."""

    other: "Side"

    def __init__(self, delay: float) -> None:
        self.delay = delay
        self.loop = asyncio.get_running_loop()
        #: What is on its way, and when it is due. Empty bytes stand for the end of the stream.
        self.in_flight: deque[tuple[float, bytes]] = deque()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if not self.in_flight:
            self.loop.call_later(self.delay, self._deliver)
        self.in_flight.append((self.loop.time() + self.delay, data))

    def connection_lost(self, error: Exception | None) -> None:
        self.data_received(b"")

    def _deliver(self) -> None:
        due, now = [], self.loop.time()
        while self.in_flight and self.in_flight[0][0] <= now + SLACK:
            due.append(self.in_flight.popleft()[1])
        if not self.other.transport.is_closing():
            self.other.transport.write(b"".join(due))
        if self.in_flight:
            self.loop.call_at(self.in_flight[0][0], self._deliver)
        elif not due[-1]:
            self.other.transport.close()


async def _proxy(parent: Parent, host: str, port: int, delay: float) -> None:
    def run() -> None:
        # uvloop and epoll round a timeout to milliseconds, and select() does not.
        asyncio.SelectorEventLoop(SelectSelector()).run_until_complete(_serve(parent, host, port, delay))

    await asyncio.to_thread(run)


async def _serve(parent: Parent, host: str, port: int, delay: float) -> None:
    loop = asyncio.get_running_loop()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        parent.send(listener.getsockname()[1])
        while True:
            client, _ = await loop.sock_accept(listener)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            near, far = Side(delay), Side(delay)
            near.other, far.other = far, near
            if host.startswith("/"):
                await loop.create_unix_connection(lambda side=far: side, f"{host}/.s.PGSQL.{port}")
            else:
                await loop.create_connection(lambda side=far: side, host, port)
            await loop.connect_accepted_socket(lambda side=near: side, client)
