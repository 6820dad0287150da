"""The running job and the open app, as user code sees them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack

from .checks import Duration
from .errors import ConfigurationError
from .gates import Gate, Slot
from .options import DispatchOptions, StartOptions

if TYPE_CHECKING:
    from ..client.ref import JobRef
    from .job import Returns

R = TypeVar("R")


class App(Protocol):
    """What a job can ask of its `Queuety`, where each of these is described.

    The features that build on jobs are typed as `Any` here, so that this module needs none of them.
    """

    state: SimpleNamespace
    schema: str

    async def dispatch(self, job: Returns[R], **options: Unpack[DispatchOptions]) -> JobRef[R]: ...
    async def dispatch_many(
        self, jobs: Iterable[Returns[R]], **options: Unpack[DispatchOptions]
    ) -> list[JobRef[R]]: ...
    async def dispatch_flow(self, flow: Any, **options: Unpack[StartOptions]) -> Any: ...
    async def stats(self) -> dict[str, dict[str, int]]: ...
    def job(self, id: int) -> JobRef[Any]: ...
    def flow(self, id: int) -> Any: ...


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
    def app(self) -> App: ...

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
chosen_app: ContextVar[App | None] = ContextVar("chosen_app", default=None)
open_apps: dict[App, asyncio.AbstractEventLoop] = {}
stand_ins: list[App] = []  # A test's fake puts an app here, so that none has to be open.


def current_job() -> JobContext:
    """The job that this task is running, in a handler or middleware. Raises `LookupError` elsewhere."""
    job = running_job.get()
    if job is None:
        raise LookupError("no job is running here: current_job() is for handlers and middleware")
    return job


def current_app() -> App:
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
