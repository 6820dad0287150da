"""The pages about what holds jobs back: all limits, one limit, and the blocked order keys."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from ..admin import Admin, NotFound
from .query import limit_named, offset_of, text
from .render import render
from .search import PAGE

BLOCKED_ABOVE_LIMITS = 5


async def limits(admin: Admin, request: Request) -> Response:
    search, offset = text(request, "search") or "", offset_of(request)
    page = await admin.limits(search=search, limit=PAGE, offset=offset)
    blocked = None if search or offset else await admin.blocked_keys(limit=BLOCKED_ABOVE_LIMITS)
    return await render(request, "limits", page=page, blocked=blocked, search=search, offset=offset, size=PAGE)


async def limit(admin: Admin, request: Request) -> Response:
    """A lock comes and goes with its holders, so the page of one that is not in use goes on watching for it."""
    named = limit_named(request)
    try:
        detail = await admin.limit(**named)
    except NotFound:
        detail = None
    return await render(request, "limit", detail=detail, named=named)


async def blocked(admin: Admin, request: Request) -> Response:
    offset = offset_of(request)
    page = await admin.blocked_keys(limit=PAGE, offset=offset)
    return await render(request, "blocked", page=page, offset=offset, size=PAGE)
