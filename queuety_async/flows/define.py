"""`Chain` and `Batch`, and how they are stored."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, Unpack, cast

import msgspec

from ..client.client import Client
from ..client.dispatch import CHUNK_BYTES, CHUNK_ROWS
from ..client.rows import NO_OPTIONS, Columns, Options, Origin, Row
from ..core.checks import known_options, name_of
from ..core.context import current_app, refuse_on_loop
from ..core.errors import PayloadError
from ..core.job import Job
from ..core.options import DispatchOptions, StartOptions
from ..postgres import callers
from ..postgres.connection import QUERY_TIMEOUT
from .ref import FlowRef

# A flow is one statement, so that it is all or nothing even on a caller's autocommit connection.
# At four bytes a character, this still fits in the largest message that PostgreSQL takes.
MAX_CHARACTERS = 200_000_000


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

    async def dispatch(self, **options: Unpack[StartOptions]) -> FlowRef:
        """Store all of it or none through the open app, and return once it is committed.

        The options apply to every job, and not to callbacks. Raises what `Queuety.dispatch` raises.
        """
        ref: FlowRef = await current_app().dispatch_flow(self, **options)
        return ref

    def dispatch_sync(self, **options: Unpack[StartOptions]) -> FlowRef:
        """`dispatch`, for a thread with no event loop. See `Queuety.dispatch_sync`."""
        refuse_on_loop("dispatch_sync()", f"await {self.kind}.dispatch()")
        ref: FlowRef = current_app().dispatch_flow_sync(self, **options)
        return ref

    def rows(self, options: StartOptions, origin: Origin | None = None) -> list[Row]:
        """The jobs and then the callbacks, checked and encoded."""
        known_options(f"a {self.kind}", options, StartOptions)
        checked = Options(cast(DispatchOptions, options))
        # In a chain, only the first job is put off. The others are due as they are released.
        later = (
            Options(cast(DispatchOptions, options | {"delay": None, "at": None})) if self.kind == "chain" else checked
        )
        rows = [(later if place else checked).row(job, origin) for place, job in enumerate(self.jobs)]
        rows += [NO_OPTIONS.row(job, origin) for job in self.callbacks.values()]
        if (size := _size(rows)) > MAX_CHARACTERS:
            raise PayloadError(
                f"this {self.kind}'s payloads are {size:,} characters as JSON, over the limit of {MAX_CHARACTERS:,}; "
                "store the data elsewhere and pass its ids"
            )
        return rows

    async def store(self, client: Client, options: StartOptions, origin: Origin | None) -> tuple[int, list[int]]:
        """The work of `Queuety.dispatch_flow`. Returns the ids of the flow and of its jobs."""
        rows = self.rows(options, origin)
        jobs, callbacks = rows[: len(self.jobs)], zip(self.callbacks, rows[len(self.jobs) :], strict=True)
        described = msgspec.json.encode([{"callback": name, **row._asdict()} for name, row in callbacks]).decode()
        connection = options.get("connection")
        arguments = *Columns.of(jobs), self.kind, self.name, self.allow_failures, described, connection is not None

        async def insert(connection: Any) -> Any:
            return await callers.fetch_row(connection, client.db.sql["enqueue_flow"], *arguments)

        if connection is not None:
            id, job_ids, transaction = await insert(connection)
            client.announcer.follow(transaction)
        else:
            timeout = QUERY_TIMEOUT + len(rows) / CHUNK_ROWS + _size(rows) / CHUNK_BYTES
            id, job_ids, _ = await client.dispatcher.commit(insert, timeout)
        return id, job_ids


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
    `finally_` when every job has ended in any way. A burial cancels the jobs that have not begun, and retrying it
    brings them back. With `allow_failures` they go on instead, and `then` is dispatched however they end.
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
    return sum([len(row.payload) for row in rows])
