"""The calls that a handler makes. They check their arguments, and hand over to the run's journal."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar, TypeVarTuple, cast, overload
from uuid import NAMESPACE_OID, uuid5

from ..core.checks import Duration, seconds_of
from ..core.context import current_job, running_job
from ..core.job import Middleware, Returns
from ..core.layers import entry_of
from ..worker.run import Run
from .durable import DurableJournal
from .functions import running_step
from .journal import Journal

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def _journal(name: str) -> Journal:
    job = cast("Run | None", running_job.get())
    if job is None:
        raise LookupError(
            f"the step {name!r} is outside any job: steps are for handlers. In a test, use testing.FakeRun"
        )
    if (outer := running_step.get()) is not None:
        raise RuntimeError(f"the step {name!r} is inside the step {outer!r}: steps do not nest, so move it out")
    if job.journal is None:
        job.journal = DurableJournal(job)
    journal: Journal = job.journal
    return journal


@overload
async def run(
    name: str, fn: Callable[[*Arguments], Awaitable[T]], *args: *Arguments, middleware: Sequence[Middleware] = ()
) -> T: ...
@overload
async def run(
    name: str, fn: Callable[[*Arguments], T], *args: *Arguments, middleware: Sequence[Middleware] = ()
) -> T: ...
async def run(
    name: str, fn: Callable[[*Arguments], Any], *args: *Arguments, middleware: Sequence[Middleware] = ()
) -> Any:
    """Call `fn(*args)` inside `middleware` and store its result, unless this step has finished before.

    `fn` is async, or else runs in a thread. The result is durable before this returns, and comes back as `fn`'s
    declared type. If a limit refuses, the job waits and resumes here. What `fn` raises passes through, and nothing
    is stored. A result that cannot be stored buries the job.

    Raises `LookupError` outside a job, and `ValueError` for a name that this run has already used.
    """
    if not callable(fn):
        raise TypeError(f"the step {name!r} needs a function and its arguments, as in run(name, fn, 1), not {fn!r}")
    if not isinstance(middleware, (list, tuple)):
        raise TypeError(f"middleware must be a list, not {middleware!r}")
    for layer in middleware:
        entry_of(layer)
    return await _journal(name).run(name, fn, args, middleware)


async def sleep(name: str, duration: Duration) -> None:
    """Suspend the job until `duration`, in seconds or as a timedelta, has passed since it first got here."""
    await _journal(name).sleep(name, seconds_of("duration", duration, allow_zero=True))


async def wait_for(name: str, timeout: Duration | None = None) -> Any:
    """Suspend the job until `JobRef.signal(name)`, and return the signal's value as plain JSON.

    Raises `TimeoutError` if none came within `timeout` of when the job first got here, and so does every replay.
    """
    seconds = None if timeout is None else seconds_of("timeout", timeout, allow_zero=True)
    return await _journal(name).wait_for(name, seconds)


async def gather(name: str, jobs: Iterable[Returns[T]]) -> list[T]:
    """Dispatch `jobs` once, suspend this job until all have ended, and return their results in order.

    Raises `NoResult` for the first that did not complete, and what `dispatch` raises for a bad job.
    """
    return await _journal(name).gather(name, list(jobs))


async def call(name: str, job: Returns[T]) -> T:
    """The same as `gather`, for one child."""
    return (await gather(name, [job]))[0]


def idempotency_key() -> str:
    """Within a step's function, a UUID that is the same each time that this step of this job is called.

    Raises `LookupError` elsewhere.
    """
    if (name := running_step.get()) is None:
        raise LookupError("no step is running here: idempotency_key() is for the function that steps.run calls")
    job = current_job()
    return str(uuid5(NAMESPACE_OID, repr((job.app.schema, job.name, job.id, name))))
