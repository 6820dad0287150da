"""The buttons. Each is a POST with its arguments in the URL, and leads back to its page, which says what was done."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qs

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ..admin import Admin, JobFilter, Selection
from ..admin.times import read_moment
from ..core.errors import JobFinished
from .query import ShownFilter, limit_named, number, text
from .render import url


async def retry(admin: Admin, request: Request) -> Response:
    return await _act_on_job(admin, request, admin.retry, "retried")


async def cancel(admin: Admin, request: Request) -> Response:
    return await _act_on_job(admin, request, admin.cancel, "cancelled")


async def retry_all(admin: Admin, request: Request) -> Response:
    matching = ShownFilter.of(request).matching.to_retry()
    return await _act_on_all(request, matching, admin.retry_matching, "retried")


async def cancel_all(admin: Admin, request: Request) -> Response:
    matching = ShownFilter.of(request).matching.to_cancel()
    return await _act_on_all(request, matching, admin.cancel_matching, "cancelled")


async def retry_flow(admin: Admin, request: Request) -> Response:
    id = request.path_params["id"]
    return _back(request, "retried-flow" if await admin.retry_flow(id) else "not-retried-flow", id)


async def cancel_flow(admin: Admin, request: Request) -> Response:
    id = request.path_params["id"]
    return _back(request, "cancelled-flow" if await admin.cancel_flow(id) else "not-cancelled-flow", id)


async def pause(admin: Admin, request: Request) -> Response:
    queue = text(request, "queue") or ""
    return _back(request, "paused" if await admin.pause(queue) else "not-paused", queue)


async def resume(admin: Admin, request: Request) -> Response:
    queue = text(request, "queue") or ""
    return _back(request, "resumed" if await admin.resume(queue) else "not-resumed", queue)


async def reopen(admin: Admin, request: Request) -> Response:
    key = text(request, "key") or ""
    await admin.reopen(key, kind=text(request, "kind"))
    return _back(request, "reopened", key)


async def override(admin: Admin, request: Request) -> Response:
    typed = await _field(request, "max")
    if not re.fullmatch(r"[0-9]{1,18}", typed):
        raise ValueError(f"max must be a whole number, not {typed[:100]!r}")
    limit = await admin.override_limit(max=int(typed), **limit_named(request))
    return _back(request, "overridden", f"“{limit.key[:150]}” was set to {limit.rule}")


async def remove_override(admin: Admin, request: Request) -> Response:
    named = limit_named(request)
    return _back(request, "restored" if await admin.remove_override(**named) else "not-restored", named["key"])


async def unblock(admin: Admin, request: Request) -> Response:
    key = text(request, "key") or ""
    return _back(request, "unblocked" if await admin.unblock(key) else "not-unblocked", key)


async def signal(admin: Admin, request: Request) -> Response:
    id, name = request.path_params["id"], text(request, "name") or ""
    try:
        is_sent = await admin.signal(id, name, await _field(request, "value"))
    except JobFinished:
        return _back(request, "not-cancelled", id)
    return _back(request, "signalled" if is_sent else "not-signalled", f"“{name[:150]}” to job #{id}")


async def pause_schedule(admin: Admin, request: Request) -> Response:
    name = text(request, "name") or ""
    return _back(request, "paused-schedule" if await admin.pause_schedule(name) else "not-paused-schedule", name)


async def resume_schedule(admin: Admin, request: Request) -> Response:
    name = text(request, "name") or ""
    return _back(request, "resumed-schedule" if await admin.resume_schedule(name) else "not-resumed-schedule", name)


async def run_schedule(admin: Admin, request: Request) -> Response:
    name = text(request, "name") or ""
    ref = await admin.run_schedule(name)
    return _back(request, "ran-schedule" if ref.created else "not-ran-schedule", f"#{ref.id} of the schedule “{name}”")


ROUTES = {
    "/jobs/{id:int}/retry": retry,
    "/jobs/{id:int}/cancel": cancel,
    "/jobs/retry-all": retry_all,
    "/jobs/cancel-all": cancel_all,
    "/flows/{id:int}/retry": retry_flow,
    "/flows/{id:int}/cancel": cancel_flow,
    "/queues/pause": pause,
    "/queues/resume": resume,
    "/jobs/{id:int}/signal": signal,
    "/limits/reset": reopen,
    "/limits/override": override,
    "/limits/remove-override": remove_override,
    "/blocked/unblock": unblock,
    "/schedules/pause": pause_schedule,
    "/schedules/resume": resume_schedule,
    "/schedules/run": run_schedule,
}


async def _act_on_job(
    admin: Admin, request: Request, action: Callable[[list[int]], Awaitable[list[int]]], done: str
) -> Response:
    id = request.path_params["id"]
    if await action([id]):
        return _back(request, done, id)
    await admin.job(id)  # It raises if the reason is that the job does not exist.
    return _back(request, f"not-{done}", id)


async def _act_on_all(
    request: Request, matching: JobFilter, action: Callable[[Selection], Awaitable[int]], done: str
) -> Response:
    count, as_of = number(request, "count"), text(request, "as_of")
    if count is None or as_of is None:
        # Nobody has been asked yet. A GET of the same address is the question.
        return RedirectResponse(f"?{request.url.query}", 303)
    taken = await action(Selection(matching, count, read_moment("as_of", as_of)))
    return _back(request, f"{done}-all" if taken == count else f"not-{done}-all", matching.describe(taken))


async def _field(request: Request, name: str) -> str:
    """What was typed into a form. It comes in the body, so that it stays out of access logs."""
    return parse_qs((await request.body()).decode()).get(name, [""])[-1].strip()


def _back(request: Request, done: str, subject: object) -> Response:
    """Return to the page that the button was on, which can only be one of the dashboard's own."""
    path, _, query = (text(request, "back") or "").partition("?")
    if not re.fullmatch(r"(/\w+)+", path, re.ASCII):
        path = "/"
    notice = {"done": done, "subject": str(subject)[:255]}
    return RedirectResponse(url(request, path, **parse_qs(query) | notice), 303)
