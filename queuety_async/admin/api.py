"""`Admin`: the readings and the actions."""

from __future__ import annotations

from ..core.checks import name_of
from .details import DetailsAdmin
from .flows import FlowsAdmin
from .schedules import SchedulesAdmin


class Admin(FlowsAdmin, DetailsAdmin, SchedulesAdmin):
    """Reads and changes the jobs of an open app.

    With `polling`, a reading of `queues`, `jobs` or `limits` that was costly is reused for up to 15 s,
    or until this object acts. Use it for whatever refreshes itself.

    Any method may raise `DatabaseError`.
    """

    async def pause(self, queue: str, *, force: bool = False) -> bool:
        """Start no more of a queue's jobs. Returns false if it was paused already.

        Raises `NotFound` for a queue that nothing has used yet, unless `force`.
        """
        name_of("queue", queue)
        if not force:
            await self._check_queue(queue)
        return bool(await self._act("admin_pause", queue))

    async def resume(self, queue: str) -> bool:
        """Undo `pause`. Returns false if it was not paused. Raises `NotFound`."""
        await self._check_queue(name_of("queue", queue))
        return bool(await self._act("admin_resume", queue))

    async def unblock(self, key: str) -> bool:
        """Let the jobs of an `in_order` key go on past the buried one that blocks them. Returns false if none does."""
        return bool((await self._act("admin_unblock", name_of("key", key)))[0][0])
