"""The part of `Admin` that reads chains and batches, retries them and cancels them."""

from __future__ import annotations

from ..core.checks import MAX_ID, whole_number
from ..flows import FlowInfo, FlowStatus, recent_flows
from .actions import ActionsAdmin
from .filters import JobFilter
from .records import FlowSummary, JobPage
from .search import page_size


class FlowsAdmin(ActionsAdmin):
    """Methods that take the id of a chain or batch raise `FlowNotFound`."""

    async def flows(self, *, before: int | None = None, limit: int = 50) -> list[FlowSummary]:
        """Up to `limit` chains and batches, newest first, with ids below `before`."""
        return await self._summarise(await recent_flows(self.app, limit=page_size(limit), before=before))

    async def flow(self, id: int) -> FlowSummary:
        """One chain or batch."""
        return (await self._summarise([await self.app.flow(id).info()]))[0]

    async def flow_jobs(self, id: int, *, after: int = 0, limit: int = 50) -> JobPage:
        """Up to `limit` of its jobs in order, with ids above `after`. Those that have been pruned are passed over."""
        flow, after = self.app.flow(id), whole_number("after", after, 0, MAX_ID - 1)
        ids = [job for (job,) in await self.app.db.fetch("admin_flow_jobs", flow.id, after, page_size(limit) + 1)]
        if not ids:
            await flow.info()
        return await self._page(ids, limit)

    async def retry_flow(self, id: int, *, fresh: bool = False) -> int:
        """Run a failed batch or a blocked chain on to its end. Returns how many buried jobs and callbacks were retried.

        The jobs that their burials cancelled or held back follow them. A flow that someone has cancelled stays so,
        and only its callbacks are retried.
        """
        flow = await self.flow(id)
        retried = len(await self.retry([flow.callbacks[role] for role in flow.buried_callbacks], fresh=fresh))
        if flow.status != FlowStatus.CANCELLED:
            retried += await self.retry_matching(JobFilter(flow=id), fresh=fresh)
        return retried

    async def cancel_flow(self, id: int) -> bool:
        """Cancel its unfinished jobs. Returns false if it had finished."""
        return await self._acting(self.app.flow(id).cancel())

    async def _summarise(self, flows: list[FlowInfo]) -> list[FlowSummary]:
        health = {id: rest for id, *rest in await self.app.db.fetch("admin_flow_health", [flow.id for flow in flows])}
        return [
            FlowSummary(**vars(flow), buried_callbacks=buried, pruned=pruned, can_retry=can_retry)
            for flow in flows
            for buried, pruned, can_retry in [health.get(flow.id, ([], flow.total, False))]
        ]
