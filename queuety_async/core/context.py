"""The running job and the open app, as user code sees them."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack
from weakref import WeakSet

from .checks import Duration
from .errors import ConfigurationError
from .gates import Holder
from .options import DispatchOptions, StartOptions

if TYPE_CHECKING:
    from ..client.ref import JobRef
    from .job import Returns

R = TypeVar("R")
P = ParamSpec("P")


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
    def dispatch_sync(self, job: Returns[R], **options: Unpack[DispatchOptions]) -> JobRef[R]: ...
    def dispatch_many_sync(self, jobs: Iterable[Returns[R]], **options: Unpack[DispatchOptions]) -> list[JobRef[R]]: ...
    def dispatch_flow_sync(self, flow: Any, **options: Unpack[StartOptions]) -> Any: ...
    def call_sync(self, function: Callable[P, Awaitable[R]], /, *args: P.args, **options: P.kwargs) -> R: ...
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
    def deferrals(self) -> int:
        """How many runs have ended by deferring the job."""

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

    def complete_sync(self, connection: Any, result: Any = None) -> None:
        """`complete`, for a thread and a blocking connection."""

    def check_cancelled(self) -> None:
        """Raise `asyncio.CancelledError` if the run is past its time or has been told to stop. It is for threads."""

    def for_this_thread(self) -> JobContext:
        """This run, in a form whose methods are safe to call from the current thread."""


running_job: ContextVar[JobContext | None] = ContextVar("running_job", default=None)
chosen_app: ContextVar[App | None] = ContextVar("chosen_app", default=None)
called_app: ContextVar[App | None] = ContextVar("called_app", default=None)  # It is set within a blocking call.
open_apps: dict[App, asyncio.AbstractEventLoop] = {}
stand_ins: list[App] = []  # A test's fake puts an app here, so that none has to be open.
default_apps: list[App] = []  # Django's app is here, since nothing opens it for a request.
all_apps: WeakSet[App] = WeakSet()

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop


def refuse_on_loop(blocking_form: str, async_form: str) -> None:
    """Raises `RuntimeError` in a thread that runs an event loop."""
    if running_loop() is not None:
        raise RuntimeError(f"{blocking_form} would block the running event loop: in async code, write `{async_form}`")


def current_job() -> JobContext:
    """The job that this task or thread is running, in a handler or middleware. Raises `LookupError` elsewhere."""
    job = running_job.get()
    if job is None:
        raise LookupError("no job is running here: current_job() is for handlers and middleware")
    return job.for_this_thread()


def current_app() -> App:
    """The app that this task opened last, else that of the running job, else the only open one.

    In a thread with no event loop, where an app opens on first use, the only app that exists will also do.
    """
    job = running_job.get()
    app = chosen_app.get() or (job and job.app)
    if app is not None and (app in open_apps or app is called_app.get()):
        return app
    loop = running_loop()
    apps = [app for app, home in open_apps.copy().items() if loop in (home, None)]
    if len(apps) == 1:
        return apps[0]
    if stand_ins:
        return stand_ins[-1]
    if default_apps and not apps:
        return default_apps[-1]
    if loop is None:
        return _only_app()
    if apps:
        raise ConfigurationError("several apps are open: name one, as in `await app.dispatch(job)`")
    raise ConfigurationError(
        "no app is open on this event loop: dispatch inside `async with app:`, or under `app.lifespan()`"
    )


def _only_app() -> App:
    if len(all_apps) > 1:
        gc.collect()  # An app that nothing refers to any more does not count.
    apps = list(all_apps)
    if len(apps) > 1:
        raise ConfigurationError("there are several apps: name one, as in `app.dispatch_sync(job)`")
    if not apps:
        raise ConfigurationError("there is no app: import the module that has `app = Queuety(…)` before dispatching")
    return apps[0]
