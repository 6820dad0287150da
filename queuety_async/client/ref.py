"""`JobRef`: a handle on a dispatched job."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

import msgspec

from ..core.checks import Duration, name_of, seconds_of
from ..core.context import refuse_on_loop
from ..core.errors import DatabaseError, JobFinished, JobNotFound, NoResult
from ..core.info import AttemptError, JobInfo, Status
from ..core.job import registry, result_type
from ..core.payload import decode_value, encode_value
from ..postgres import callers
from ..postgres.database import Database
from .announcer import Announcer
from .results import ResultWaiter

R = TypeVar("R", covariant=True)
T = TypeVar("T")
P = ParamSpec("P")

# `watch` looks again after the first of these many seconds, and less often while nothing changes.
SHORTEST_LOOK, LONGEST_LOOK = 0.05, 0.5


class Source(Protocol):
    """The parts of an app that a ref reads from. They raise `ConfigurationError` while the app is closed."""

    @property
    def announcer(self) -> Announcer: ...

    @property
    def db(self) -> Database: ...

    @property
    def results(self) -> ResultWaiter: ...

    def call_sync(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **options: P.kwargs) -> T: ...


class JobRef(Generic[R]):
    """`created` is false if a unique dispatch found its job already there."""

    __slots__ = ("_app", "created", "id")

    def __init__(self, app: Source, id: int, created: bool = True) -> None:
        self._app = app
        self.id = id
        self.created = created

    def __repr__(self) -> str:
        return f"JobRef({self.id})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobRef) and (self._app, self.id) == (other._app, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    async def info(self) -> JobInfo:
        """The job as it is now. Raises `JobNotFound`."""
        rows = await self._app.db.fetch("info", self.id)
        if not rows:
            raise self._not_found()
        return JobInfo.from_row(rows[0])

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job to end, through any outage, and return what `handle` returned.

        Raises `NoResult` if the job was buried, skipped or cancelled, or its result could not be stored;
        `JobNotFound`; and `TimeoutError` after `timeout` seconds, which leaves the job alone.
        """
        seconds = None if timeout is None else seconds_of("timeout", timeout)
        try:
            async with asyncio.timeout(seconds):
                ending = await self._app.results.wait(self.id)
        except TimeoutError:
            raise TimeoutError(f"job {self.id} did not finish within {seconds:g} s") from None
        if ending["status"] is None:
            raise self._not_found()
        value: R = result_of(ending)
        return value

    async def watch(self) -> AsyncIterator[JobInfo]:
        """Yield the job as it is now, and then whenever its status, progress or steps have changed, until it ends.

        Changes in quick succession are seen as one. It goes on through an outage. Raises `JobNotFound`.
        """
        seen, pause = None, SHORTEST_LOOK
        while True:
            info = None
            with suppress(DatabaseError):
                version = [row[0] for row in await self._app.db.fetch("job_version", self.id)]
                if version != seen:
                    info, seen = await self.info(), version
            if info is not None:
                yield info
                if info.status.is_final:
                    return
            pause = SHORTEST_LOOK if info else min(pause * 1.25, LONGEST_LOOK)
            await asyncio.sleep(pause)

    async def signal(self, name: str, value: Any = None, connection: Any = None) -> bool:
        """Give `value` to the job's `steps.wait_for(name)`, now or when it gets there.

        With `connection`, the signal is sent in that connection's transaction. Returns false if the job already has a
        signal of this name, which stands. Raises `JobFinished`, `JobNotFound`, and `PayloadError` for a bad value.
        """
        db, arguments = self._app.db, (self.id, name_of("a signal's name", name), encode_value(value))
        if connection is None:
            (row,) = await db.fetch("signal", *arguments)
        else:
            row = await callers.fetch_row(connection, db.sql["signal"], *arguments)
        status, is_first, transaction = row
        if status is None:
            raise self._not_found()
        if is_first is None:
            raise JobFinished(f"the signal {name!r} cannot reach job {self.id}, which has ended as {status}")
        self._app.announcer.follow(transaction)
        return bool(is_first)

    def result_sync(self, timeout: Duration | None = None) -> R:
        """`result`, for a thread with no event loop."""
        refuse_on_loop("result_sync()", "await ref.result()")
        return self._app.call_sync(self.result, timeout)

    async def cancel(self) -> bool:
        """Cancel the job, on whichever worker it may be running. Returns false if it had already finished."""
        ((reached,),) = await self._app.db.fetch("cancel", [self.id], "cancelled on request")
        return bool(reached)

    def _not_found(self) -> JobNotFound:
        return JobNotFound(f"there is no job {self.id}: it was never committed, or has been pruned")


def result_of(ending: Any) -> Any:
    """What a job returned, from a row of how it ended. Raises `NoResult`."""
    id, name, status, result, reason, last_error = ending
    if status != Status.COMPLETED or reason is not None:
        message = f"job {id} ({name}) was {status}: {reason}"
        if status == Status.BURIED and last_error:
            message += f"; last error: {msgspec.json.decode(last_error, type=AttemptError)}"
        raise NoResult(message, Status(status), reason)
    return decode_value(result_type(registry.get(name)), result or "null")
