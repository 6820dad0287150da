"""`Chain` and `Batch`, and how they are stored."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, Unpack, cast

from ..checks import Duration, known_options, name_of
from ..context import current_app
from ..dispatch import CHUNK_BYTES, CHUNK_ROWS
from ..errors import PayloadError
from ..job import DispatchOptions, Job
from ..postgres import callers
from ..postgres.link import QUERY_TIMEOUT
from ..rows import KEY, NO_OPTIONS, PAYLOAD, Options, Row
from .ref import FlowRef

if TYPE_CHECKING:
    from ..app import Queuety

# A flow is one statement, so that it is all or nothing even on a caller's autocommit connection.
# At four bytes a character, this still fits in the largest message that PostgreSQL takes.
MAX_CHARACTERS = 200_000_000


class FlowOptions(TypedDict, total=False):
    """The keywords of a chain's or a batch's `dispatch`. They mean what they do for a job."""

    queue: str | None
    priority: int | None
    max_attempts: int | None
    delay: Duration | None
    at: datetime | None
    connection: Any


class Flow:
    """What chains and batches share. `name` is for people, and defaults to the first job's."""

    kind: ClassVar[str]
    max_jobs: ClassVar[int]

    def __init__(self, jobs: Iterable[Job], *, name: str | None = None) -> None:
        if not isinstance(jobs, Iterable):
            raise TypeError(f"a {self.kind} takes a list of jobs, not {jobs!r}")
        self.jobs = list(jobs)
        if len(self.jobs) > self.max_jobs:
            raise ValueError(f"a {self.kind} holds at most {self.max_jobs:,} jobs, not {len(self.jobs):,}: split it")
        for job in self.jobs:
            _check_job(f"each item of a {self.kind}", job)
        default_name = self.jobs[0].__job__.name if self.jobs else "empty"
        self.name = default_name if name is None else name_of("name", name)
        self.callbacks: dict[str, Job] = {}
        self.allow_failures = False

    async def dispatch(self, **options: Unpack[FlowOptions]) -> FlowRef:
        """Store all of it or none through the open app, and return once it is committed.

        The options apply to every job, and not to callbacks. Raises what `Queuety.dispatch` raises.
        """
        return await current_app().dispatch_flow(self, **options)

    def rows(self, options: FlowOptions, trace: str | None = None) -> list[Row]:
        """The jobs and then the callbacks, checked and encoded."""
        known_options(f"a {self.kind}", options, FlowOptions)
        checked = Options(cast(DispatchOptions, options))
        rows = [checked.row(job, trace) for job in self.jobs]
        rows += [NO_OPTIONS.row(job, trace) for job in self.callbacks.values()]
        if (size := _size(rows)) > MAX_CHARACTERS:
            raise PayloadError(
                f"this {self.kind}'s payloads are {size:,} characters as JSON, over the limit of {MAX_CHARACTERS:,}; "
                "store the data elsewhere and pass its ids"
            )
        return rows

    async def store(self, app: Queuety, options: FlowOptions) -> FlowRef:
        """The work of `Queuety.dispatch_flow`."""
        rows = self.rows(options, app.trace_hook() if app.trace_hook else None)
        columns = [[row[n] for row in rows] for n in range(KEY)]
        arguments = self.kind, self.name, self.allow_failures, list(self.callbacks), *columns

        async def insert(connection: Any) -> Any:
            return await callers.fetch_row(connection, app.db.sql["enqueue_flow"], *arguments)

        if (connection := options.get("connection")) is not None:
            id, job_ids = await insert(connection)
        else:
            timeout = QUERY_TIMEOUT + len(rows) / CHUNK_ROWS + _size(rows) / CHUNK_BYTES
            id, job_ids = await app.dispatcher.commit(insert, timeout)
        return FlowRef(app, id, job_ids)


class Chain(Flow):
    """Jobs that run in order: each starts when the one before it completes. `delay` and `at` put off the first.

    After a buried job the rest wait, and go on if it is retried and completes.
    After a skipped or cancelled one, the rest are cancelled.
    """

    kind = "chain"
    max_jobs = 100_000


class Batch(Flow):
    """Jobs that run side by side, with callbacks that are each dispatched at most once.

    `catch` is dispatched when a job is first buried, `then` when every job has completed or been skipped, and
    `finally_` when every job has ended in any way. A burial cancels the jobs that are not running,
    unless `allow_failures` is true: then they go on, and `then` is dispatched however they end.
    """

    kind = "batch"
    max_jobs = 1_000_000

    def __init__(
        self,
        jobs: Iterable[Job],
        *,
        then: Job | None = None,
        catch: Job | None = None,
        finally_: Job | None = None,
        allow_failures: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(jobs, name=name)
        if not isinstance(allow_failures, bool):
            raise TypeError(f"allow_failures must be True or False, not {allow_failures!r}")
        self.allow_failures = allow_failures
        for keyword, job in {"then": then, "catch": catch, "finally_": finally_}.items():
            if job is not None:
                _check_job(keyword, job)
                self.callbacks[keyword.rstrip("_")] = job


def _check_job(what: str, job: object) -> None:
    if isinstance(job, Flow):
        raise TypeError(f"{what} must be a job, not a {job.kind}: dispatch the {job.kind} from a job's handle()")
    if not isinstance(job, Job):
        raise TypeError(f"{what} must be an instance of a Job subclass, not {job!r}")


def _size(rows: list[Row]) -> int:
    return sum([len(row[PAYLOAD]) for row in rows])
