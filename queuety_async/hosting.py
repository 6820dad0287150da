"""Runs an app, and a worker with it, for the lifespan of a web application."""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, Protocol

from .worker import Worker, WorkerOptions

Lifespan = Callable[[Any], AbstractAsyncContextManager[Any]]


class Hosted(Protocol):
    """What a lifespan needs of the app."""

    async def __aenter__(self) -> object: ...
    async def __aexit__(self, *_: object) -> None: ...
    @property
    def worker(self) -> Callable[..., Worker]: ...


def lifespan(app: Hosted, own: Lifespan | None, with_worker: bool, options: WorkerOptions) -> Lifespan:
    if not isinstance(with_worker, bool):
        raise TypeError(f"worker must be True or False, not {with_worker!r}; its options are keywords beside it")
    if options and not with_worker:
        raise ValueError(f"{', '.join(options)} has no meaning with worker=False")
    options = options | {"queues": app.worker(**options).queues}  # Checked now, and an iterator is read once.
    inner = _as_lifespan(own)

    # The worker starts last and stops first, so its jobs can use whatever the host's own lifespan sets up.
    @asynccontextmanager
    async def run(host: Any) -> AsyncIterator[Any]:
        async with app, inner(host) as state, app.worker(**options) if with_worker else nullcontext():
            yield state

    return run


def _signature(function: Any) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # By default the annotations would be evaluated, and they may name what is imported only for typing.
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _as_lifespan(own: Any) -> Lifespan:
    if own is None:
        return lambda _host: nullcontext()
    try:
        _signature(own).bind("the web app")
    except TypeError:
        raise TypeError(
            f"a lifespan is a function of the web app, not a {type(own).__qualname__}: "
            "write lifespan=app.lifespan(), or lifespan=app.lifespan(your_lifespan)"
        ) from None
    return asynccontextmanager(own) if inspect.isasyncgenfunction(own) else own
