"""The onion: calls each layer with a `next` that leads to the one inside it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ..core.errors import Defer, Skip, deciding, is_failure
from ..core.job import Job, Middleware, Next
from ..core.layers import entry_of
from ..limits.guard import Guard, Passage
from ..limits.owner import Owner

Handle = TypeVar("Handle", bound=Callable[..., Awaitable[Any]])


def transparent(handle: Handle) -> Handle:
    """Mark a `handle` that never swallows a deferral or a skip, which spares the pipeline watching it."""
    handle.__dict__["transparent"] = True
    return handle


class Pipeline:
    """One way through the layers. It watches what passes between them, since a layer may swallow it."""

    __slots__ = ("_depth", "_handler", "_layers", "_owner", "_swallowed")

    def __init__(self, layers: Sequence[Middleware], handler: Next, owner: Owner) -> None:
        self._layers = layers
        self._handler = handler
        self._owner = owner
        self._depth = 0
        self._swallowed: BaseException | None = None

    async def run(self, job: Job) -> None:
        """Returns only if the handler was called, and neither deferred nor skipped its job."""
        await self._enter(0, job)
        if self._swallowed is not None:
            raise self._swallowed
        if self._depth < len(self._layers):
            raise Skip(str(self.stopped_by))

    @property
    def stopped_by(self) -> str | None:
        """The name of the layer that the job did not get past."""
        if self._depth == len(self._layers):
            return None
        layer = self._layers[self._depth]
        return getattr(layer, "__name__", type(layer).__name__)

    def _enter(self, depth: int, job: Job) -> Awaitable[Any]:
        layers, end = self._layers, depth
        if depth > self._depth:
            self._depth = depth
        if depth == len(layers):
            return self._handler(job)
        for layer in layers[depth:]:
            if not (isinstance(layer, Guard) and layer.joins_others):
                break
            end += 1
        if end > depth:
            return self._pass_guards(depth, end, job)
        entry = entry_of(layers[depth])
        return entry(job, partial(self._enter if hasattr(entry, "transparent") else self._watch, depth + 1))

    async def _pass_guards(self, depth: int, end: int, job: Job) -> Any:
        passage = Passage(self._layers[depth:end], self._owner, job, not depth)  # type: ignore[arg-type]
        try:
            async with passage:
                return await self._enter(end, job)
        except BaseException:
            self._depth = max(self._depth, depth + passage.refused_by)
            raise

    async def _watch(self, depth: int, job: Job) -> Any:
        self._swallowed = None
        try:
            return await self._enter(depth, job)
        except (Defer, Skip, ExceptionGroup) as signal:
            if not is_failure(signal):
                self._swallowed = deciding(signal)
            raise
