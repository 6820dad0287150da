"""The part of `Admin` that reads schedules, pauses them and runs them out of turn."""

from __future__ import annotations

from typing import Any

from ..client.ref import JobRef
from ..schedules import ScheduleInfo, list_schedules
from .base import AdminBase
from .records import SchedulePage
from .search import page_size


class SchedulesAdmin(AdminBase):
    """An unknown name raises `ScheduleNotFound`."""

    async def schedules(self) -> list[ScheduleInfo]:
        """Every stored or declared schedule: the active ones first, by their next run."""
        return await list_schedules(self.app)

    async def schedule_page(
        self, *, after: str | None = None, limit: int = 50, search: str = "", troubled: bool = False
    ) -> SchedulePage:
        """The first `limit` schedules by name, of those above `after`. A page is ordered as `schedules` is.

        `search` is any part of a schedule's name or its job's. With `troubled`, only those that have a `problem` count.
        """
        found = await list_schedules(
            self.app, after=after, limit=page_size(limit) + 1, search=search, troubled=troubled
        )
        # A schedule has a row for each of its rules, and those stay on one page.
        names = sorted({each.name for each in found})
        if len(names) <= limit:
            return SchedulePage(found, None)
        return SchedulePage([each for each in found if each.name != names[-1]], names[-2])

    async def troubled_schedules(self) -> int:
        """How many schedules have a `problem`."""
        return int((await self._scans.fetch("count_troubled_schedules"))[0][0])

    async def pause_schedule(self, name: str) -> bool:
        """Stop a schedule's ticks. Returns false if it was paused already."""
        return await self._acting(self.app.schedules.pause(name))

    async def resume_schedule(self, name: str) -> bool:
        """Go on from its next tick. Returns false if it was not paused."""
        return await self._acting(self.app.schedules.resume(name))

    async def run_schedule(self, name: str) -> JobRef[Any]:
        """Dispatch a schedule's job now. The ref is not `created` if `unique` found an unfinished twin."""
        return await self._acting(self.app.schedules.run_now(name))
