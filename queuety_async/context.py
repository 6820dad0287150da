"""The running job and the open app, as seen from inside user code."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from .errors import ConfigurationError

if TYPE_CHECKING:
    from .app import Queuety
    from .checks import Duration
    from .gates import Gate, Slot


class JobContext(Protocol):
    """One run of a job, from `current_job()`."""

    id: int
    attempt: int
    """Counts from 1. Waiting, deferring and losing a worker do not raise it."""
    max_attempts: int
    losses: int
    """How many runs in a row have ended with the death of their worker."""
    name: str
    queue: str
    started: bool
    """Whether the handler has been called."""
    waited: float
    """Seconds from when the job was due until this run was claimed."""
    stopped_by: str | None
    """Once the run is over, the name of the middleware that it did not get past."""
    trace: str | None
    """What the app's `trace_hook` returned at dispatch."""

    @property
    def app(self) -> Queuety: ...

    @property
    def timeout_error(self) -> Exception | None:
        """While a time limit is cancelling the job, the error that the attempt will fail with."""

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Show how far the job is in `JobInfo.progress`. It returns at once; the latest value is sent soon."""

    async def complete(self, connection: Any, result: Any = None) -> None:
        """Complete the job in the transaction that `connection` is in, so that both commit or neither does.

        Raises `Superseded` if this run no longer owns the job, which should roll the transaction back,
        and `ConfigurationError` if the connection is not in one. `result` is stored in place of `handle`'s.
        """

    def time_limit(
        self, seconds: Duration, error: Callable[[], Exception], *, extend: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """Cancel the block after `seconds` and raise `error()`. With `extend`, it may outlast `job_timeout`."""

    def on_start(self, callback: Callable[[], object]) -> None:
        """Call `callback` as the handler starts, which it may never do."""

    def take(self, gate: Gate) -> asyncio.Future[Slot]:
        """Ask for a slot. If the `Slot` is false it was refused: `raise Wait(gate)` to queue for one."""

    def try_lock(self, gate: Gate) -> asyncio.Future[Slot]:
        """Take the PostgreSQL advisory lock for the gate's kind and key. The `Slot` is false if it is held."""

    def close(self, gate: Gate, seconds: Duration) -> None:
        """Refuse everyone at `gate` for `seconds` from now, or longer if it is already closed for longer."""


running_job: ContextVar[JobContext | None] = ContextVar("running_job", default=None)
chosen_app: ContextVar[Queuety | None] = ContextVar("chosen_app", default=None)
open_apps: dict[Queuety, asyncio.AbstractEventLoop] = {}
stand_ins: list[Queuety] = []  # A test's fake puts an app here, so that none has to be open.


def current_job() -> JobContext:
    """The job that this task is running, in a handler or middleware. Raises `LookupError` elsewhere."""
    job = running_job.get()
    if job is None:
        raise LookupError("no job is running here: current_job() is for handlers and middleware")
    return job


def current_app() -> Queuety:
    """The app that this task opened last, else that of the running job, else the only open one."""
    job = running_job.get()
    app = chosen_app.get() or (job and job.app)
    if app is not None and app in open_apps:
        return app
    loop = asyncio.get_running_loop()
    apps = [app for app, home in open_apps.copy().items() if home is loop]
    if len(apps) == 1:
        return apps[0]
    if stand_ins:
        return stand_ins[-1]
    if apps:
        raise ConfigurationError("several apps are open: name one, as in `await app.dispatch(job)`")
    raise ConfigurationError(
        "no app is open on this event loop: dispatch inside `async with app:`, or under `app.lifespan()`"
    )
