"""Turns a template into a response, and gives templates their links and formats."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

from ..core.checks import MAX_COUNT, printable
from ..core.info import Status

MAX_TEXT = 100_000

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


async def render(request: Request, template: str, **values: Any) -> HTMLResponse:
    html = await _templates.get_template(f"{template}.html").render_async(
        values,
        url=partial(url, request),
        here=_here(request),
        may_post=request.scope["queuety.permissions"].may_post,
        query=request.query_params,
        now=datetime.now(UTC),
    )
    return HTMLResponse(html, headers=HEADERS)


def url(request: Request, path: str, /, **query: object) -> str:
    """A link within the dashboard. It names no host, so it is right behind any proxy."""
    return quote(request.scope["queuety.prefix"].rstrip("/")) + path + _query_string(query)


def _here(request: Request) -> str:
    """This page within the dashboard, with its filters and without what is good for only one view."""
    path = request.scope["path"].removeprefix(request.scope["queuety.prefix"].rstrip("/"))
    query = request.query_params
    kept = {name: query.getlist(name) for name in query if name not in ("token", "done", "subject")}
    return "/" + quote(path.lstrip("/")) + _query_string(kept)


def _query_string(query: Mapping[str, object]) -> str:
    """A list is a parameter that is repeated."""
    pairs = [(name, each) for name, value in query.items() for each in (value if isinstance(value, list) else [value])]
    given = urlencode([(name, value) for name, value in pairs if value is not None and value != ""])
    return given and f"?{given}"


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}".rstrip("0").rstrip(".")


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    for size, unit, part, part_unit in (86_400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s"):
        whole, rest = divmod(int(seconds), size)
        if whole:
            return f"{whole:,} {unit}" + (f" {rest // part} {part_unit}" if whole < 10 and rest >= part else "")
    return f"{int(seconds)} s"


def _as_text(value: object) -> object:
    """Everything that a template prints passes here, so control characters show as escapes wherever they are."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    if (excess := len(value) - MAX_TEXT) > 0:
        value = f"{value[: MAX_TEXT // 2]}\n\n[{excess:,} characters are left out here]\n\n{value[-MAX_TEXT // 2 :]}"
    return printable(value, len(value), keep="\n\t")


_templates = Environment(
    loader=PackageLoader("queuety_async.dashboard"),
    autoescape=True,
    enable_async=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(statuses=list(Status), max_text=MAX_TEXT, max_count=MAX_COUNT)
_templates.filters.update(
    duration=_duration,
    json=partial(json.dumps, indent=2, ensure_ascii=False),
    number=_number,
    utc=lambda moment, form="%Y-%m-%d %H:%M:%S UTC": moment.astimezone(UTC).strftime(form),
)
