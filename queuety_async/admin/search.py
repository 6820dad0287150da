"""The part of `Admin` that lists jobs, counts them and groups their errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import replace
from itertools import chain, repeat
from math import inf
from time import monotonic
from typing import Any, Literal

import msgspec

from ..core.checks import MAX_ID, Duration, seconds_of, whole_number
from ..core.info import Status
from .base import AdminBase, NotFound
from .filters import UNFINISHED, JobFilter, filter_of, id_in
from .records import ErrorGroup, ErrorPage, JobPage, JobSummary, Reach, Tally

MAX_PAGE = 10_000
PREVIEW = 200
# How many jobs each statement of a search reads. The first ones are small, since they often fill a page, and they are
# run whatever the time, so that a small queue is searched whole even on a slow connection.
FIRST_STRETCHES = (1000, 8000)
STRETCH = 32_000
# A backlog of over this many jobs is not counted whole with less than this many seconds to spare.
LARGE_BACKLOG = 200_000
TIME_FOR_TOTALS = 0.1


class Search:
    """Goes down the ids, and yields what each stretch holds for an aim of `search()` in sql/search.sql.

    `reach` is how far it has looked, or None once it has looked at everything.
    """

    def __init__(
        self,
        fetch: Callable[..., Awaitable[list[Any]]],
        matching: JobFilter,
        within: Duration | None = None,
        **narrowing: Any,
    ) -> None:
        self._fetch = fetch
        self._filter = matching.encode(**narrowing)
        self._is_light = not (matching.reads_payloads or matching.is_about_errors)
        self._deadline = inf if within is None else monotonic() + seconds_of("within", within, allow_zero=True)
        self.reach: Reach | None = None

    async def stretches(
        self, aim: Literal["ids", "counts", "errors"], below: int = MAX_ID, wanted: int | None = None
    ) -> AsyncIterator[Any]:
        for step, size in enumerate(chain(FIRST_STRETCHES, repeat(STRETCH))):
            is_optional = step >= len(FIRST_STRETCHES)
            if is_optional and monotonic() >= self._deadline:
                return
            sweep = is_optional and self._is_light and aim != "errors"
            ((answer, below, at),) = await self._fetch("admin_search", self._filter, below, size, sweep, aim, wanted)
            self.reach = None if below is None else Reach(below, at)
            yield msgspec.json.decode(answer)
            if below is None:
                return

    async def ids(self, wanted: int, below: int = MAX_ID) -> list[int]:
        """The newest matches: as many as are wanted, unless the jobs or the time run out first."""
        found: list[int] = []
        async for ids in self.stretches("ids", below, wanted):
            found += ids
            if len(found) >= wanted:
                break
        return found[:wanted]

    async def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        async for found in self.stretches("counts"):
            counts.update(found)
        return counts


class SearchAdmin(AdminBase):
    """These methods take a `JobFilter`, or its conditions as keywords. An unknown queue raises `NotFound`, and an
    unknown chain or batch `FlowNotFound`. They look at every job unless `within` gives them about that many seconds.
    Then the result's `reach` says how far back they looked, and is None if they got through.
    """

    async def jobs(
        self,
        matching: JobFilter | None = None,
        /,
        *,
        before: int | None = None,
        limit: int = 50,
        within: Duration | None = None,
        **conditions: Any,
    ) -> JobPage:
        """Up to `limit` jobs, newest first, with ids below `before`."""
        matching = filter_of(matching, conditions)
        search = Search(self._scans.fetch, matching, within)
        below = MAX_ID if before is None else whole_number("before", before, 0, MAX_ID)
        ids = await search.ids(page_size(limit) + 1, below)
        if not ids:
            await self._check(matching)
        page = await self._page(ids, limit)
        if page.next is None and search.reach:
            page = replace(page, next=search.reach.id, reach=search.reach)
        if before is None and (id := id_in(matching.text)) is not None and id not in ids[:limit]:
            page = replace(page, by_id=next(iter(await self.summaries([id])), None))
        return page

    async def summaries(self, ids: Iterable[int]) -> list[JobSummary]:
        """These jobs, in the order given, without those that are not there."""
        rows = await self.app.db.fetch("admin_jobs", [whole_number("a job's id", id, 0, MAX_ID) for id in ids], PREVIEW)
        return [msgspec.convert(dict(row), JobSummary) for row in rows]

    async def count(self, matching: JobFilter | None = None, /, **conditions: Any) -> int:
        """How many jobs match. It may read every job."""
        return (await self.tally(matching, **conditions)).total

    async def tally(
        self, matching: JobFilter | None = None, /, *, within: Duration | None = None, **conditions: Any
    ) -> Tally:
        """How many jobs match, by status."""
        matching = filter_of(matching, conditions)
        if matching.has_totals and await self._has_time_for_totals(matching, within):
            return await self._totals(matching)
        search = Search(self._scans.fetch, matching, within)
        if not (counts := await search.counts()):
            await self._check(matching)
        return Tally({status.value: counts[status] for status in Status}, search.reach)

    async def errors(
        self, matching: JobFilter | None = None, /, *, within: Duration | None = None, **conditions: Any
    ) -> ErrorPage:
        """The buried jobs and those that are being retried, grouped by their last errors, the largest group first.

        Give a `status` to group other jobs that have failed, such as those that completed in the end.
        """
        matching = filter_of(matching, conditions)
        matching = replace(matching, status=matching.status or (*UNFINISHED, Status.BURIED))
        search = Search(self._scans.fetch, matching, within, only_failed=True)
        groups: dict[tuple[str, str, str], ErrorGroup] = {}
        async for found in search.stretches("errors"):
            for group in msgspec.convert(found, list[ErrorGroup]):
                key = group.name, group.type, group.place
                groups[key] = _merged(groups[key], group) if key in groups else group
        if not groups:
            await self._check(matching)
        return ErrorPage(sorted(groups.values(), key=lambda group: (-group.count, -group.job)), search.reach)

    async def _has_time_for_totals(self, matching: JobFilter, within: Duration | None) -> bool:
        """They take a pass over the unfinished jobs, which cannot be cut short."""
        if within is None or seconds_of("within", within, allow_zero=True) >= TIME_FOR_TOTALS:
            return True
        reads_backlog = not all(status.is_final for status in matching.statuses)
        return not (reads_backlog and await self.app.db.fetch("admin_backlog_exceeds", LARGE_BACKLOG))

    async def _totals(self, matching: JobFilter) -> Tally:
        """Queues have running totals, so history need not be read."""
        await self._check(matching)
        rows = await self.app.db.fetch("admin_queues")
        if not all(status.is_final for status in matching.statuses):
            rows += await self._scans.fetch("admin_live_counts")
        counts = {status.value: 0 for status in Status}
        for queue, status, count, *_ in rows:
            if status in matching.statuses and matching.queue in (None, queue):
                counts[status] += count
        return Tally(counts, None)

    async def _page(self, ids: list[int], limit: int) -> JobPage:
        return JobPage(await self.summaries(ids[:limit]), ids[limit - 1] if len(ids) > limit else None)

    async def _check(self, matching: JobFilter) -> None:
        """A mistyped queue or flow is an error, and not an empty list."""
        await self._check_queue(matching.queue)
        if matching.flow is not None:
            await self.app.flow(matching.flow).info()

    async def _check_queue(self, queue: str | None) -> None:
        if queue is not None and not (await self.app.db.fetch("admin_has_queue", queue))[0][0]:
            raise NotFound(f"there is no queue {queue!r}: no job or worker names it")


def page_size(limit: int) -> int:
    return whole_number("limit", limit, 1, MAX_PAGE)


def _merged(newer: ErrorGroup, older: ErrorGroup) -> ErrorGroup:
    return replace(
        newer,
        count=newer.count + older.count,
        buried=newer.buried + older.buried,
        retrying=newer.retrying + older.retrying,
        first_seen=min(newer.first_seen, older.first_seen),
        last_seen=max(newer.last_seen, older.last_seen),
    )
