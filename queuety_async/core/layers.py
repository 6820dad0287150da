"""Reads a job's list of middleware, and checks that each item is one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from .job import Job, Middleware, Next

_SEQUENCES = list, tuple


def entry_of(layer: Any) -> Callable[[Job, Next], Awaitable[object]]:
    """What to call for a layer. Raises `TypeError` if it is not a middleware."""
    if isinstance(layer, type):
        raise TypeError(f"middleware must be an instance: write {layer.__name__}(…), not {layer.__name__}")
    entry: Callable[[Job, Next], Awaitable[object]] = getattr(layer, "handle", layer)
    if not callable(entry):
        raise TypeError(f"middleware must be `async def f(job, next)`, or have such a `handle`, not {layer!r}")
    return entry


def layers_of(job: Job, outer: Sequence[Middleware]) -> Sequence[Middleware]:
    own = job.middleware()
    if not isinstance(own, _SEQUENCES):
        raise TypeError(f"{type(job).__qualname__}.middleware() must return a list, not {own!r}")
    return [*outer, *own] if outer else own
