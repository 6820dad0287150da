"""The pages that find jobs, and the question that comes before acting on all that was found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from time import monotonic

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ..admin import Admin, JobFilter, JobPage, NotFound, Selection
from ..admin.filters import RETRYABLE, UNFINISHED, id_in
from ..core.info import Status
from ..flows import FlowNotFound
from .query import ShownFilter, filter_params, number, offset_of, text
from .render import render, url

PAGE = 50
# A search starts no further statement after this many seconds: at first, and once the reader has asked it to go on.
QUICK_LOOK = 0.2
LONG_LOOK = 4.0


@dataclass(frozen=True)
class Count:
    """How many jobs match. Unless it `is_exact`, there may be more."""

    total: int
    is_exact: bool


async def jobs(admin: Admin, request: Request) -> Response:
    shown, before = ShownFilter.of(request), number(request, "before")
    matching = shown.matching
    if matching.text and matching.text.startswith("#") and (id := id_in(matching.text)) is not None:
        return RedirectResponse(url(request, f"/jobs/{id}"), 303)
    time_left = _timer(request)
    page = await admin.jobs(matching, before=before, limit=PAGE, within=time_left())
    count, tabs = await _counts(admin, shown, None if before else page, time_left)
    queues = sorted({*await admin.queue_names(), *(job.queue for job in page.jobs)})
    values = {"shown": shown, "page": page, "before": before, "count": count, "tabs": tabs, "queues": queues}
    return await render(request, "jobs", **values, **_bulk_labels(matching, page, tabs))


def _bulk_labels(matching: JobFilter, page: JobPage, tabs: Mapping[str, int] | None) -> dict[str, str | None]:
    """A bulk button needs a filter, and a match that it would take. Its label says so if it would leave others."""
    present = {job.status for job in page.jobs}
    present.update(status for status in matching.statuses if tabs and tabs[status])
    retry = cancel = None
    if matching.given():
        if matching.status and set(matching.status) <= set(RETRYABLE):
            retry = "Retry all" if Status.BURIED in present or any(job.can_retry for job in page.jobs) else None
        elif Status.BURIED in present:
            retry = "Retry all buried"
        if not present.isdisjoint(UNFINISHED):
            cancel = "Cancel all" if set(matching.statuses) <= set(UNFINISHED) else "Cancel all unfinished"
    return {"retry_label": retry, "cancel_label": cancel}


async def _counts(
    admin: Admin, shown: ShownFilter, first_page: JobPage | None, time_left: Callable[[], float]
) -> tuple[Count, Mapping[str, int] | None]:
    """The filter's count, and the counts of the status tabs if there is time to get them whole."""
    matching, wider = shown.matching, shown.any_status
    listed = len(first_page.jobs) if first_page else 0
    is_all_listed = first_page is not None and first_page.next is None
    if first_page and first_page.reach:
        return Count(listed, False), None
    if first_page and is_all_listed and not matching.status:
        return Count(listed, True), Counter(job.status.value for job in first_page.jobs)
    tally = await admin.tally(wider, within=0 if matching.status and not wider.has_totals else time_left())
    if tally.reach is None and set(matching.statuses) <= set(wider.statuses):
        return Count(sum(tally.counts[status] for status in matching.statuses), True), tally.counts
    if is_all_listed:
        return Count(listed, True), None
    if matching.status:
        tally = await admin.tally(matching, within=time_left())
    return Count(max(tally.total, listed), tally.reach is None), None


async def errors(admin: Admin, request: Request) -> Response:
    shown, offset = ShownFilter.of(request), offset_of(request)
    page = await admin.errors(shown.matching, within=_timer(request)())
    queues = await admin.queue_names()
    return await render(request, "errors", shown=shown, page=page, offset=offset, size=PAGE, queues=queues)


async def with_form(path: str, page: Callable[..., Awaitable[Response]], admin: Admin, request: Request) -> Response:
    """A filter that is not valid is shown again as it was typed, so that it can be put right."""
    try:
        return await page(admin, request)
    except (ValueError, NotFound, FlowNotFound) as error:
        shown = ShownFilter(JobFilter(), filter_params(request))
        response = await render(request, "bad_filter", path=path, shown=shown, queues=[], message=str(error))
        response.status_code = 400 if isinstance(error, ValueError) else 404
        return response


async def question(verb: str, select: Callable[..., Awaitable[Selection]], admin: Admin, request: Request) -> Response:
    """Its button carries the count and the time of counting, which bound what the action takes."""
    shown = ShownFilter.of(request)
    chosen = await select(admin, shown.matching, within=LONG_LOOK)
    return await render(request, "question", verb=verb, shown=shown, chosen=chosen, back=text(request, "back"))


def _timer(request: Request) -> Callable[[], float]:
    deadline = monotonic() + (LONG_LOOK if text(request, "look") else QUICK_LOOK)
    return lambda: max(deadline - monotonic(), 0)
