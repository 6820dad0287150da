"""What a contender's processes do in a measurement. `graphile.mjs` plays the same roles in Node.

Processes compare readings of the monotonic clock, which they share on Linux and macOS.
"""

from __future__ import annotations

import asyncio
import importlib
import random
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..harness import Parent

if TYPE_CHECKING:
    from . import PythonContender

BATCH = 1000


async def play(parent: Parent, module: str, role: str, dsn: str, mode: str, options: dict[str, Any]) -> None:
    contender = importlib.import_module(module).Adapter(dsn, mode)
    if role != "worker":
        await contender.connect()
        await contender.install()
    await ROLES[role](parent, contender, **options)


def start_counter(parent: Parent, starts: int, timings: bool = False) -> Callable[[int], None]:
    """A function for the handler to call. It tells the parent once so many different jobs have started."""
    times: dict[int, float] = {}

    def started(number: int) -> None:
        times[number] = monotonic()
        if len(times) == starts:
            parent.send(list(times.items()) if timings else "handled")

    return started


async def filler(parent: Parent, contender: PythonContender, jobs: int) -> None:
    for first in range(0, jobs, BATCH):
        await contender.dispatch_many(range(first, min(first + BATCH, jobs)))
    parent.send("filled")


async def worker(parent: Parent, contender: PythonContender, **options: Any) -> None:
    type(contender).started = staticmethod(start_counter(parent, **options))
    await parent.receive()  # Another process has installed the schema.
    await contender.connect()
    parent.send("ready")
    await parent.receive()
    await contender.work()
    raise RuntimeError(f"{contender.package}: the worker stopped by itself")


async def producer(
    parent: Parent, contender: PythonContender, jobs: int, seconds: float, tasks: int, many: bool
) -> None:
    # Pools grow and statements are prepared on first use.
    await asyncio.gather(*(contender.dispatch(number) for number in range(tasks)))
    parent.send(tasks)
    await parent.receive()
    count, start = 0, monotonic()

    async def produce() -> None:
        nonlocal count
        while count < jobs and monotonic() - start < seconds:
            count += BATCH if many else 1
            await (contender.dispatch_many(range(count - BATCH, count)) if many else contender.dispatch(count))

    await asyncio.gather(*(produce() for _ in range(tasks)))
    parent.send([count, monotonic() - start])


async def pacer(parent: Parent, contender: PythonContender, jobs: int) -> None:
    parent.send("ready")
    await parent.receive()
    times = []
    for number in range(jobs):
        # Uneven gaps cannot fall into step with a worker's timer.
        await asyncio.sleep(random.uniform(0.015, 0.035))
        times.append(monotonic())
        await contender.dispatch(number)
    parent.send(times)


ROLES = {role.__name__: role for role in (filler, worker, producer, pacer)}
