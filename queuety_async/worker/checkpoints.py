"""Gathers what running jobs have to store before they go on, for the worker's next statement."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

import asyncpg
import msgspec

from ..core.errors import DatabaseError, Superseded
from .wire import Checkpoint, WaitState, WorkArguments, checkpoint_columns, read_checkpoint_answer

MAX_BATCH = 2000
MAX_BATCH_BYTES = 8_000_000
MAX_FAILURES = 4
# More than this many go in two halves by turns, so that the server stores one while the jobs of the other go on.
WORTH_HALVING = 200
# These say that someone else was in the way, which is no fault of the checkpoint.
_CONFLICTS = asyncpg.LockNotAvailableError.sqlstate, asyncpg.DeadlockDetectedError.sqlstate


class Write(msgspec.Struct):
    checkpoint: Checkpoint
    future: asyncio.Future[WaitState | None]
    failures: int = 0


class Checkpoints:
    """After a failure, batches are halved until the one at fault is alone. Its run alone then gets the error."""

    def __init__(self, send_soon: Callable[[], None]) -> None:
        self._send_soon = send_soon
        self._loop = asyncio.get_running_loop()
        self._writes: deque[Write] = deque()
        self._batch_size = MAX_BATCH
        self._just_stored = 0

    def write(self, checkpoint: Checkpoint) -> asyncio.Future[WaitState | None]:
        """The future is done once the checkpoint is durable, or else has `Superseded` or `DatabaseError`.

        The checkpoint is stored even if the future is cancelled, since it may be the result of a costly call.
        """
        future = self._loop.create_future()
        self._add(Write(checkpoint, future))
        return future

    def _add(self, write: Write) -> None:
        if not self._writes:
            self._send_soon()
        self._writes.append(write)

    def take_batch(self, arguments: WorkArguments) -> list[Write]:
        """Fill in the checkpoints to write next. `answer` or `failed` must follow."""
        writes, size = self._writes, 0
        if not writes:
            return []
        most = min(max((len(writes) + self._just_stored + 1) // 2, WORTH_HALVING), self._batch_size)
        batch: list[Write] = []
        while writes and len(batch) < most and size < MAX_BATCH_BYTES:
            batch.append(write := writes.popleft())
            size += len(write.checkpoint.result or "")
        arguments.checkpoints = checkpoint_columns([write.checkpoint for write in batch])
        if writes:
            self._send_soon()
        return batch

    def answer(self, batch: list[Write], text: str) -> None:
        answer = read_checkpoint_answer(text)
        if answer.error is not None:
            self.failed(batch, DatabaseError(answer.error, sqlstate=answer.sqlstate))
            return
        self._batch_size = min(self._batch_size * 2, MAX_BATCH)
        for position in answer.refused or ():
            _fail(batch[position - 1], Superseded("the job is no longer this worker's"))
        for position, write in enumerate(batch, 1):
            if not write.future.done():
                write.future.set_result(answer.waits.get(position))
        self._just_stored = len(batch)
        self._loop.call_soon(self._note_that_jobs_went_on)

    def _note_that_jobs_went_on(self) -> None:
        self._just_stored = 0

    def failed(self, batch: list[Write], error: Exception) -> None:
        sqlstate = getattr(error, "sqlstate", None)
        was_sent = sqlstate is not None or getattr(error, "may_have_committed", True)
        if was_sent and len(batch) == 1:
            self._try_later(batch[0], error, is_at_fault=sqlstate not in _CONFLICTS)
        elif batch:
            self._writes.extendleft(reversed(batch))
            self._batch_size = len(batch) // 2 if was_sent else self._batch_size
            self._send_soon()

    def _try_later(self, write: Write, error: Exception, *, is_at_fault: bool) -> None:
        write.failures += is_at_fault
        if write.failures == MAX_FAILURES:
            _fail(write, DatabaseError(f"the step {write.checkpoint.name!r} could not be stored: {error}"))
        else:
            self._loop.call_later(0.05 if is_at_fault else 0.5, self._add, write)


def _fail(write: Write, error: Exception) -> None:
    if not write.future.done():
        write.future.set_exception(error)
