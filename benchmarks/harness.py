"""What any benchmark needs: a server, a fresh database, and child processes to talk to."""

import asyncio
import gc
import json
import os
import pkgutil
import secrets
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import asyncpg
import uvloop


@contextmanager
def server(dsn: str | None = None) -> Iterator[str]:
    """Yield `dsn`, or else that of an embedded server which is deleted afterwards."""
    if dsn:
        yield dsn
        return
    from queuety_async.postgres.embedded import lease

    # /tmp is often held in memory, where a durable commit costs nothing.
    with (
        tempfile.TemporaryDirectory(prefix="queuety-bench-", dir="/var/tmp") as folder,
        closing(lease(folder)) as embedded,
    ):
        yield embedded.dsn


@asynccontextmanager
async def connect(dsn: str) -> AsyncIterator[asyncpg.Connection]:
    connection = await asyncpg.connect(dsn)
    try:
        yield connection
    finally:
        await connection.close()


@asynccontextmanager
async def fresh_database(server_dsn: str) -> AsyncIterator[str]:
    """Yield the DSN of a new, empty database, and drop it afterwards."""
    name = f"bench_{secrets.token_hex(6)}"
    url = urlsplit(server_dsn)
    async with connect(server_dsn) as admin:
        await admin.execute(f"CREATE DATABASE {name} TEMPLATE template0")
        try:
            # geturl() would drop the "//" of a socket DSN that has no user.
            yield f"{url.scheme}://{url.netloc}/{name}?{url.query}".rstrip("?")
        finally:
            await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@dataclass
class Child:
    """The parent's end of the link to a child process. Messages are JSON values."""

    process: asyncio.subprocess.Process

    def send(self, message: Any = None) -> None:
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self, timeout: float = 600) -> Any:
        line = await asyncio.wait_for(self.process.stdout.readline(), timeout)
        if not line:
            raise RuntimeError(f"A child process exited with status {await self.process.wait()}")
        return json.loads(line)


class Parent:
    """The child's end of the link."""

    def __init__(self) -> None:
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._outbox = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # Whatever a library prints must not pass for a message.
        threading.Thread(target=self._read, args=[asyncio.get_running_loop()], daemon=True).start()

    def send(self, message: Any = None) -> None:
        print(json.dumps(message), file=self._outbox, flush=True)

    async def receive(self) -> Any:
        return await self._inbox.get()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        # Not sys.stdin: a daemon thread that holds its lock aborts the interpreter's shutdown.
        for line in os.fdopen(os.dup(0)):
            loop.call_soon_threadsafe(self._inbox.put_nowait, json.loads(line))
        os._exit(1)  # The parent is gone.


def child(function: Callable[..., Awaitable[None]], *args: Any) -> AbstractAsyncContextManager[Child]:
    """Run `await function(parent, *args)` on uvloop in a new process, which is killed on exit.

    `function` must be at the top level of a module, and `args` JSON values.
    """
    target = f"{sys.modules[function.__module__].__spec__.name}:{function.__name__}"
    return program([sys.executable, "-m", __name__], [target, args])


@asynccontextmanager
async def program(command: list[str], first_message: Any, **variables: str) -> AsyncIterator[Child]:
    """Run a program that exchanges lines of JSON, with more environment variables. It is killed on exit."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, limit=2**26, cwd=Path(__file__).parents[1], env=os.environ | variables
    )
    link = Child(process)
    try:
        link.send(first_message)  # On the command line, a DSN's password would show in `ps`.
        yield link
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def _child_main() -> None:
    parent = Parent()
    target, args = await parent.receive()
    gc.set_threshold(50_000)  # As `queuety-async worker` does, and so that no contender is without it.
    await pkgutil.resolve_name(target)(parent, *args)
    await asyncio.Future()  # The parent ends this process, so that its signal never races an exit.


if __name__ == "__main__":
    uvloop.run(_child_main())
