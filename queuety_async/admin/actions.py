"""The part of `Admin` that retries, cancels and deletes jobs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any

from ..core.checks import MAX_ID, Duration, whole_number
from ..core.info import Status
from .filters import RETRYABLE, JobFilter, filter_of
from .records import Selection
from .search import Search, SearchAdmin

BATCH = 1000
CANCELLED = "cancelled on request"


class ActionsAdmin(SearchAdmin):
    """Bulk actions commit a thousand jobs at a time, so workers never wait long for them.

    To ask before one, show a `Selection` from `select_to_retry` or `select_to_cancel`, and then pass that in place of
    the filter. No more jobs are taken than it counted, and none that was dispatched or finished after it was made.
    """

    async def retry(self, ids: Iterable[int], *, fresh: bool = False) -> list[int]:
        """Run buried, cancelled or skipped jobs again, with fresh attempts. Returns the ids that were retried.

        In a chain only a buried job is, since any other could run out of its turn. A job keeps its steps and
        signals, unless `fresh` is true.
        """
        return await self._act_on_ids(ids, _retry_query(fresh), RETRYABLE)

    async def select_to_retry(self, matching: JobFilter, *, within: Duration | None = None) -> Selection:
        """Count what `retry_matching` would take."""
        return await self._select(matching.to_retry(), within, only_retryable=True)

    async def retry_matching(self, matching: JobFilter | Selection, *, fresh: bool = False) -> int:
        """Retry the buried jobs that match, or the cancelled or skipped ones if the filter asks. Returns how many."""
        matching, most, as_of = await self._bounds(matching)
        matching = matching.to_retry()
        # They go back oldest first, so that the jobs of an order key keep their order.
        ids = await Search(self._search, matching, only_retryable=True, as_of=as_of).ids(most)
        return len(await self._act_on_ids(ids, _retry_query(fresh), matching.statuses))

    async def retry_buried(self, *, fresh: bool = False, **conditions: Any) -> int:
        """Retry every buried job that meets the conditions of a `JobFilter`, once each. Returns how many."""
        return await self.retry_matching(JobFilter(status=Status.BURIED, **conditions), fresh=fresh)

    async def cancel(self, ids: Iterable[int]) -> list[int]:
        """Cancel jobs, running or not. Returns the ids of those that had not finished."""
        return await self._act_on_ids(ids, "cancel", CANCELLED)

    async def select_to_cancel(self, matching: JobFilter, *, within: Duration | None = None) -> Selection:
        """Count what `cancel_matching` would take."""
        return await self._select(matching.to_cancel(), within)

    async def cancel_matching(self, matching: JobFilter | Selection) -> int:
        """Cancel the unfinished jobs that match, running or not. Returns how many."""
        matching, most, as_of = await self._bounds(matching)
        matching = matching.to_cancel()
        return await self._act_on_matches(matching, most, as_of, "admin_cancel_if", matching.statuses, CANCELLED)

    async def cancel_all(self, status: Status | str, **conditions: Any) -> int:
        """Cancel the `pending`, `waiting` or `processing` jobs that meet the conditions. Returns how many."""
        if not status:
            raise ValueError("cancel_all needs a status: pending, waiting, processing or unfinished")
        return await self.cancel_matching(JobFilter(status=status, **conditions))

    async def select_to_purge(self, matching: JobFilter) -> Selection:
        """Count what `purge` would take."""
        return await self._select(_purgeable(matching), None)

    async def purge(self, status: Status | str | JobFilter | Selection, **conditions: Any) -> int:
        """Delete the jobs with a status that meet the conditions, or a filter's matches, for good. Returns how many.

        Running jobs cannot be purged.
        """
        chosen = status if isinstance(status, JobFilter | Selection) else JobFilter(status=status)
        matching, most, as_of = await self._bounds(chosen, **conditions)
        return await self._act_on_matches(_purgeable(matching), most, as_of, "admin_purge", matching.statuses)

    async def _select(self, matching: JobFilter, within: Duration | None, **narrowing: bool) -> Selection:
        await self._check(matching)
        at = await self._now()
        search = Search(self._search, matching, within, as_of=at, **narrowing)
        return Selection(matching, (await search.counts()).total(), at, search.reach is None)

    async def _now(self) -> datetime:
        now: datetime = (await self.app.db.fetch("admin_now"))[0][0]
        return now

    async def _bounds(self, chosen: JobFilter | Selection, **conditions: Any) -> tuple[JobFilter, int, datetime]:
        """An action ends even if jobs keep arriving, or come back."""
        if isinstance(chosen, Selection):
            return replace(chosen.filter, **conditions), whole_number("count", chosen.count, 0), chosen.at
        matching = filter_of(chosen, conditions)
        await self._check(matching)
        return matching, MAX_ID, await self._now()

    async def _act_on_ids(self, ids: Iterable[int], query: str, *args: Any) -> list[int]:
        wanted = sorted({whole_number("a job's id", id, 0, MAX_ID) for id in ids})
        done: list[int] = []
        for start in range(0, len(wanted), BATCH):
            done += (await self._act(query, wanted[start : start + BATCH], *args))[0][0]
        return sorted(done)

    async def _act_on_matches(self, matching: JobFilter, most: int, as_of: datetime, query: str, *args: Any) -> int:
        """The newest go first, so that ending a job does not start the next of its order key, which is to end too."""
        done = 0
        async for ids in Search(self._search, matching, as_of=as_of).stretches("ids", wanted=most):
            del ids[most:]
            for start in range(0, len(ids), BATCH):
                done += len(await self._act_on_ids(ids[start : start + BATCH], query, *args))
            if not (most := most - len(ids)):
                break
        return done


def _retry_query(fresh: bool) -> str:
    return "admin_retry_afresh" if fresh else "admin_retry"


def _purgeable(matching: JobFilter) -> JobFilter:
    if not matching.status or Status.PROCESSING in matching.status:
        raise ValueError("purge needs a status other than processing: cancel running jobs first")
    return matching
