"""A supplier's API for the demo to call: rate-limited, flaky, and served on loopback."""

import asyncio
import json
import time
from contextlib import suppress

REQUESTS_A_SECOND = 12
HANGS_ON_REQUEST = 7
BREAKS_ON_REQUEST, STAYS_BROKEN_FOR = 25, 1.5


class Supplier:
    def __init__(self) -> None:
        self.requests: list[float] = []
        self.too_many = 0
        self._broken_until = 0.0

    async def __aenter__(self) -> "Supplier":
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()

    async def get(self, page: int) -> list[str]:
        """The client. A real app would use httpx or aiohttp."""
        reader, writer = await asyncio.open_connection(*self._server.sockets[0].getsockname())
        try:
            writer.write(f"GET /products/{page} HTTP/1.0\r\n\r\n".encode())
            status, _, body = (await reader.read()).decode().partition("\r\n\r\n")
        finally:
            writer.close()
        if status != "HTTP/1.0 200 OK":
            raise ConnectionError(status.removeprefix("HTTP/1.0 "))
        return json.loads(body)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            page = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().rpartition("/")[2]
            status = self._status()
            if len(self.requests) == HANGS_ON_REQUEST:
                await reader.read()
            else:
                await asyncio.sleep(0.05)
                products = [f"SKU-{page}-{n}" for n in range(25)]
                writer.write(f"HTTP/1.0 {status}\r\n\r\n{json.dumps(products)}".encode())
        writer.close()

    def _status(self) -> str:
        self.requests.append(now := time.monotonic())
        if len(self.requests) == BREAKS_ON_REQUEST:
            self._broken_until = now + STAYS_BROKEN_FOR
        if sum(at > now - 1 for at in self.requests) > REQUESTS_A_SECOND:
            self.too_many += 1
            return "429 Too Many Requests"
        return "503 Service Unavailable" if now < self._broken_until else "200 OK"
