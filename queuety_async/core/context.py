"""The running job and the open app, as user code sees them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack

from .checks import Duration
from .errors import ConfigurationError
from .gates import Holder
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
    def acquire(self, *guards: Any, timeout: Duration | None = None, priority: int = 0) -> Any: ...


class JobContext(Holder, Protocol):
    """One run of a job, from `current_job()`. `Holder` has the calls that limits are made from."""

    id: int
    attempt: int
    """Counts from 1. Waiting, deferring and losing a worker do not raise it."""
    max_attempts: int
    name: str
    queue: str
    tenant: str
    """It is empty if the job has none."""
    waited: float
    """Seconds from when the job was due until this run was claimed."""
    stopped_by: str | None
    """Once the run is over, the name of the middleware that it did not get past."""

    @property
    def trace(self) -> str | None:
        """What the app's `trace_hook` returned at dispatch."""

    @property
    def app(self) -> App: ...

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Show how far the job is in `JobInfo.progress`. It returns at once; the latest value is sent soon."""

    async def complete(self, connection: Any, result: Any = None) -> None:
        """Complete the job in the transaction that `connection` is in, so that both commit or neither does.

        Raises `Superseded` if this run no longer owns the job, which should roll the transaction back,
        and `ConfigurationError` if the connection is not in one. `result` is stored in place of `handle`'s.
        """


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
