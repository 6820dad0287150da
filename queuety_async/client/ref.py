"""`JobRef`: a handle on a dispatched job."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, ParamSpec, Protocol, TypeVar

import msgspec

from ..core.checks import Duration, seconds_of
from ..core.context import refuse_on_loop
from ..core.errors import JobNotFound, NoResult
from ..core.info import AttemptError, JobInfo, Status
from ..core.job import registry, result_type
from ..core.payload import decode_value
from ..postgres.database import Database
from .results import ResultWaiter

R = TypeVar("R", covariant=True)
T = TypeVar("T")
P = ParamSpec("P")


class Source(Protocol):
    """The parts of an app that a ref reads from. They raise `ConfigurationError` while the app is closed."""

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
                _, name, status, result, reason, last_error = await self._app.results.wait(self.id)
        except TimeoutError:
            raise TimeoutError(f"job {self.id} did not finish within {seconds:g} s") from None
        if status is None:
            raise self._not_found()
        if status != Status.COMPLETED or reason is not None:
            message = f"job {self.id} ({name}) was {status}: {reason}"
            if status == Status.BURIED and last_error:
                message += f"; last error: {msgspec.json.decode(last_error, type=AttemptError)}"
            raise NoResult(message, Status(status), reason)
        value: R = decode_value(result_type(registry.get(name)), result or "null")
        return value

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
