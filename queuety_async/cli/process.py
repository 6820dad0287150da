"""Runs a worker as the whole of a process: its event loop, its signals and its exit."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import threading
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from functools import partial

import click

from ..postgres.compatibility import OutdatedRelease
from ..worker import Worker

try:
    from uvloop import new_event_loop
except ImportError:
    from asyncio import new_event_loop  # type: ignore[assignment]

log = logging.getLogger("queuety_async")

# How long past its grace a worker may take to stop. Only a blocked loop or a stuck thread gets this far.
OVERTIME = 7.0
OVERTIME_WHEN_HURRIED = 3.0
# The exit status of a worker that is too old for the schema. It is EX_CONFIG, since a restart would not help.
OUTDATED = 78


class _Outdated(click.ClickException):
    exit_code = OUTDATED


def run_worker(worker: Worker, *, drain: bool) -> None:
    """The first SIGTERM or Ctrl-C stops it gracefully, and the second at once."""
    loop = new_event_loop()
    stop = asyncio.Event()
    signals = 0

    # A plain handler, since the loop's own would not run while a job blocks the loop.
    def on_signal(_number: int, _frame: object) -> None:
        nonlocal signals
        signals += 1
        _exit_after(worker.shutdown_grace + OVERTIME if signals == 1 else OVERTIME_WHEN_HURRIED, 1)
        loop.call_soon_threadsafe(stop.set if signals == 1 else worker.hurry)

    for number in signal.SIGTERM, signal.SIGINT:
        previous = signal.signal(number, on_signal)
        # Or a process that a job forks, as multiprocessing does, could not be terminated.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=partial(signal.signal, number, previous))
    # A batch of jobs is thousands of short-lived objects, which the default would scan again and again.
    gc.freeze()
    gc.set_threshold(50_000)

    main = loop.create_task(_work(worker, stop, drain))
    ended = loop.create_task(asyncio.wait([main]))
    while not ended.done():
        # When a task that a job started calls sys.exit(), asyncio raises that here as well as in the job.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_until_complete(ended)
    error = main.exception()
    if isinstance(error, OutdatedRelease):
        _exit_after(2, OUTDATED)
        raise _Outdated(str(error))
    _exit_after(2, 0 if error is None else 1)
    main.result()


async def _work(worker: Worker, stop: asyncio.Event, drain: bool) -> None:
    async with AsyncExitStack() as stack:
        # Opening the app may take any time, if it has to wait for old workers before it upgrades the schema.
        await _unless_stopped(stack.enter_async_context(worker.app), stop)
        if not stop.is_set():
            await stack.enter_async_context(worker)
            await _unless_stopped(worker.drain() if drain else worker.wait(), stop)


async def _unless_stopped(work: Awaitable[object], stop: asyncio.Event) -> None:
    ends = [asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())]
    done, pending = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.wait(ends)
    for task in done:
        task.result()


def _exit_after(seconds: float, status: int) -> None:
    def end() -> None:
        log.error("a job or a thread would not stop, so the process is ending without it")
        os._exit(status)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
