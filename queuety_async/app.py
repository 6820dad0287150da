"""`Queuety`: the front that wires the parts together."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from datetime import timedelta
from functools import partial
from ssl import SSLContext
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, Unpack, cast

import anyio

from . import hosting
from .blocking.views import BlockingContext
from .client.announcer import Announcer
from .client.client import Client
from .client.ref import JobRef
from .client.results import ResultWaiter
from .client.rows import NO_OPTIONS, Options, Origin
from .core.checks import MAX_ID, Duration, seconds_of, whole_number
from .core.context import refuse_on_loop, running_loop
from .core.errors import ConfigurationError
from .core.info import Status
from .core.job import Job, Middleware, Returns
from .core.layers import entry_of
from .core.options import DispatchOptions, StartOptions
from .core.propagation import Propagated, Propagation
from .flows import Flow, FlowRef
from .limits.acquire import Acquisition, Permit
from .limits.callers import Callers
from .limits.guard import Guard
from .opening import Openable
from .postgres.address import Password
from .postgres.callers import check_blocking
from .postgres.database import Database
from .postgres.migrate import ensure_schema
from .postgres.statements import Sql
from .schedules import ScheduleOptions, Schedules
from .worker import Observer, Worker, WorkerOptions
from .worker.hooks import SharedHook
from .worker.thread_pool import DEFAULT_THREADS

R = TypeVar("R")
Hook = TypeVar("Hook", bound="Callable[[Queuety], AsyncIterator[None]]")


class _Parts(NamedTuple):
    client: Client
    callers: Callers


class Queuety(Openable[_Parts]):
    """A job queue in one schema of one database. Building it connects to nothing.

    Async code opens it with `async with`. For blocking code, it opens on first use.

    `dsn` is a PostgreSQL URL or key=value string, `"embedded"` or `"embedded:PATH"`, and defaults to `QUEUETY_DSN`.
    If it leads to a transaction pooler, workers also need `direct_dsn`, which defaults to `QUEUETY_DIRECT_DSN`.
    `password` and `ssl` replace what both DSNs say. The password may be a function, plain or async, which is
    called for each new connection.
    `middleware` wraps every job's own. Finished jobs, other than buried ones, are deleted after
    `retention`, or never if it is None.
    `propagate` lists context variables that jobs take along from their dispatch. It may map each to its type.
    """

    def __init__(
        self,
        dsn: str | None = None,
        *,
        schema: str = "queuety",
        middleware: Iterable[Middleware] = (),
        auto_migrate: bool = True,
        retention: Duration | None = timedelta(days=7),
        direct_dsn: str | None = None,
        password: Password | None = None,
        ssl: SSLContext | None = None,
        propagate: Propagated = (),
    ) -> None:
        if not (password is None or isinstance(password, str) or callable(password)):
            raise TypeError(f"password must be a str or a function that returns one, not a {type(password).__name__}")
        if not (ssl is None or isinstance(ssl, SSLContext)):
            raise TypeError(f"ssl must be an ssl.SSLContext, not a {type(ssl).__name__}; a mode goes in the DSN")
        self.password = password
        self.ssl = ssl
        self.dsn = dsn
        self.direct_dsn = direct_dsn
        self.schema = Sql(schema).schema
        self.middleware = list(middleware)
        for layer in self.middleware:
            entry_of(layer)
        self.auto_migrate = auto_migrate
        self.retention = None if retention is None else seconds_of("retention", retention)
        self.state = SimpleNamespace()
        """The user's shared things, such as an HTTP client. Jobs reach it as `current_job().app.state`."""
        self.schedules = Schedules(self)
        """Stored schedules: `put`, `delete`, `pause`, `resume`, `run_now` and `get`."""
        self.worker_hooks: list[Callable[[Queuety], AbstractAsyncContextManager[object]]] = [
            lambda app: app.schedules.ticking()
        ]
        self.observers: list[Observer] = []
        """Each is called with every run and its outcome, on the worker that ran it."""
        self.trace_hook: Callable[[], str | None] | None = None
        """Called at each dispatch. What it returns reaches the job as `current_job().trace`."""
        self.propagation = Propagation(propagate)
        self.thread_clean_ups: list[Callable[[], object]] = []
        """Each is called after each `def handle` and `def failed`, in its thread."""
        super().__init__()

    async def _open(self, closers: AsyncExitStack) -> _Parts | None:
        dsn = self.dsn or self._default_dsn()
        if not dsn:
            raise ConfigurationError(
                'no database was chosen: pass a DSN or set QUEUETY_DSN, either to "postgresql://…" '
                'or, for a private server, to "embedded"'
            )
        direct_dsn = self.direct_dsn or os.environ.get("QUEUETY_DIRECT_DSN")
        if dsn == "embedded" or dsn.startswith("embedded:"):
            from .postgres import embedded

            lease = await anyio.to_thread.run_sync(embedded.lease, dsn.partition(":")[2] or None)
            closers.push_async_callback(anyio.to_thread.run_sync, lease.close)
            db = Database(Sql(self.schema), lease.dsn)
        else:
            db = Database(Sql(self.schema), dsn, direct_dsn, password=self.password, ssl=self.ssl)
        closers.callback(db.close)
        await ensure_schema(db, migrate=self.auto_migrate)
        client = Client(db)
        closers.push_async_callback(client.close)
        callers = Callers(db)
        closers.push_async_callback(callers.close)
        await closers.enter_async_context(self.schedules.opened(db))
        return _Parts(client, callers)

    def _default_dsn(self) -> str | None:
        return os.environ.get("QUEUETY_DSN")

    @property
    def client(self) -> Client:
        return self._opened().client

    @property
    def db(self) -> Database:
        return self.client.db

    @property
    def announcer(self) -> Announcer:
        return self.client.announcer

    @property
    def results(self) -> ResultWaiter:
        return self.client.results

    @property
    def callers(self) -> Callers:
        return self._opened().callers

    def origin(self) -> Origin | None:
        """What a job that is dispatched here and now takes along."""
        trace = self.trace_hook() if self.trace_hook else None
        context = self.propagation.capture() if self.propagation.variables else None
        return Origin(trace, context) if trace or context else None

    async def dispatch(self, job: Returns[R], **options: Unpack[DispatchOptions]) -> JobRef[R]:
        """Store a job, and return once it is committed.

        `queue`, `priority` and `max_attempts` override the class's. `delay` or `at` puts the start off.
        With `connection`, the job is stored in that connection's transaction. With `unique`, an unfinished
        twin is returned instead; `debounce` then gives it this payload and a later start, up to `max_wait`.

        Raises `PayloadError`, `TypeError` or `ValueError` before any SQL, and `DispatchError` within 30 s.
        """
        checked = Options(options) if options else NO_OPTIONS
        row = checked.row(job, self.origin())
        return JobRef(self, *await self.client.dispatcher.store_one(row, checked))

    async def dispatch_many(self, jobs: Iterable[Returns[R]], **options: Unpack[DispatchOptions]) -> list[JobRef[R]]:
        """Store all of the jobs or none, and return their refs in order. The options are those of `dispatch`."""
        checked, origin = Options(options), self.origin()
        rows = [checked.row(job, origin) for job in jobs]
        stored = await self.client.dispatcher.store(rows, checked) if rows else []
        return [JobRef(self, id, created) for id, created in stored]

    async def dispatch_flow(self, flow: Flow, **options: Unpack[StartOptions]) -> FlowRef:
        """Store a `Chain` or a `Batch`, all or nothing. See `Flow.dispatch`."""
        return FlowRef(self, *await flow.store(self.client, options, self.origin()))

    def dispatch_sync(self, job: Returns[R], **options: Unpack[DispatchOptions]) -> JobRef[R]:
        """`dispatch`, for a thread with no event loop. Raises `RuntimeError` in one that has.

        `connection` is a blocking one: of psycopg, SQLAlchemy or Django.
        """
        return self._store_sync("dispatch", job, options)  # type: ignore[no-any-return]

    def dispatch_many_sync(self, jobs: Iterable[Returns[R]], **options: Unpack[DispatchOptions]) -> list[JobRef[R]]:
        """`dispatch_many`, for a thread with no event loop. `jobs` is read in that thread, so it may query."""
        return self._store_sync("dispatch_many", list(jobs), options)  # type: ignore[no-any-return]

    def dispatch_flow_sync(self, flow: Flow, **options: Unpack[StartOptions]) -> FlowRef:
        """`dispatch_flow`, for a thread with no event loop."""
        return self._store_sync("dispatch_flow", flow, options)  # type: ignore[no-any-return]

    def _store_sync(self, method: str, subject: object, options: StartOptions) -> Any:
        """Unlike a wait, it is not cut short when the job that calls it is cancelled."""
        refuse_on_loop(f"{method}_sync()", f"await app.{method}(…)")
        check_blocking(options.get("connection"))
        if "connection" not in options and (connection := self._ambient_connection()) is not None:
            options = options | {"connection": connection}
        return self._start_call(partial(getattr(self, method), subject, **options), cancellable=False).wait()

    def _ambient_connection(self) -> object | None:
        """The connection whose transaction this thread's dispatches join, unless they name another."""
        return None

    def acquire(self, *guards: Guard, timeout: Duration | None = None, priority: int = 0) -> Acquisition:
        """Guard a block through this app, where several are open. See `queuety_async.acquire`."""
        if running_loop() is None:
            again = partial(self.acquire, *guards, timeout=timeout, priority=priority)
            return cast(Acquisition, BlockingContext(self._start_call, again))
        return Permit(self.callers, guards, timeout, priority)

    def schedule(self, job: Job, **options: Unpack[ScheduleOptions]) -> None:
        """Have this app's workers dispatch `job` once at each tick of `cron` (in `timezone`, or UTC) or `every`.

        `name` identifies the schedule, and defaults to one made from the job and its fields. The other options are
        those of `dispatch`. If the app is already open and has no worker, this process ticks until the app closes.

        Raises `ValueError`, `TypeError` or `PayloadError` at once.
        """
        self.schedules.declare(job, options)

    def flow(self, id: int) -> FlowRef:
        """The ref of the chain or batch with this id."""
        return FlowRef(self, id)

    def job(self, id: int) -> JobRef[Any]:
        """The ref of the job with this id."""
        return JobRef(self, whole_number("a job's id", id, 0, MAX_ID))

    async def stats(self) -> dict[str, dict[str, int]]:
        """How many jobs there are, as `{queue: {status: count}}`. Each queue has every status, if only 0."""
        counts: dict[str, dict[str, int]] = {}
        for queue, status, count in await self.db.fetch("stats"):
            counts.setdefault(queue, {status.value: 0 for status in Status})[status] = count
        return counts

    def worker(
        self,
        queues: Iterable[str] | None = None,
        concurrency: int = 100,
        job_timeout: Duration = 300,
        shutdown_grace: Duration = 25,
        threads: int = DEFAULT_THREADS,
    ) -> Worker:
        """A worker for `queues`, or for all. Run it with `async with`, or call its `drain()`.

        It runs up to `concurrency` jobs at once, each for at most `job_timeout` seconds. When it stops,
        running jobs have `shutdown_grace` seconds to finish before they are cancelled and put back.
        Up to `threads` of its jobs can be in a `def handle` at once.
        """
        return Worker(self, queues, concurrency, job_timeout, shutdown_grace, threads)

    def worker_lifespan(self, hook: Hook) -> Hook:
        """Decorate an async generator of the app: it runs to its `yield` as a worker starts, and on as it stops.

        Workers that run side by side share one run of it. If it raises before its `yield`, none starts.
        """
        self.worker_hooks.append(SharedHook(hook))
        return hook

    def lifespan(
        self, own: hosting.Lifespan | None = None, /, *, worker: bool = True, **options: Unpack[WorkerOptions]
    ) -> hosting.Lifespan:
        """For `FastAPI(lifespan=…)` and Starlette: keeps the app open, with a worker unless `worker` is false.

        `own` is your lifespan, which runs while the app is open and outlasts the worker.
        The options are those of `worker()`. Raises `TypeError` or `ValueError` for a bad one.
        """
        return hosting.lifespan(self, own, worker, options)

    def cleanup_ctx(
        self, *, worker: bool = True, **options: Unpack[WorkerOptions]
    ) -> Callable[[Any], AsyncIterator[None]]:
        """The same as `lifespan`, for aiohttp's `web_app.cleanup_ctx.append(…)`."""
        lifespan = self.lifespan(worker=worker, **options)

        async def context(web_app: Any) -> AsyncIterator[None]:
            async with lifespan(web_app):
                yield

        return context
