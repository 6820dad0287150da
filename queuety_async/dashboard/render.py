"""Turns a template into a response, and gives templates their links and formats."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

from ..core.checks import printable
from ..core.info import Status

MAX_TEXT = 100_000

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def render(request: Request, template: str, **values: Any) -> HTMLResponse:
    page = _templates.get_template(f"{template}.html")
    html = page.render(values, url=partial(url, request), query=request.query_params, now=datetime.now(UTC))
    return HTMLResponse(html, headers=_HEADERS)


def url(request: Request, path: str, **query: object) -> str:
    """A link within the dashboard. It names no host, so it is right behind any proxy."""
    given = urlencode({name: value for name, value in query.items() if value is not None and value != ""})
    return quote(request.scope["queuety.prefix"].rstrip("/")) + path + (given and f"?{given}")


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
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value, MAX_TEXT, keep="\n\t")
    return value


_templates = Environment(
    loader=PackageLoader("queuety_async.dashboard"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(statuses=list(Status))
_templates.filters.update(
    duration=_duration,
    json=partial(json.dumps, indent=2, ensure_ascii=False),
    number=lambda value: f"{value:,.2f}".rstrip("0").rstrip("."),
    serving=lambda workers, queue: sum(each.queues is None or queue in each.queues for each in workers),
    utc=lambda moment, form="%Y-%m-%d %H:%M:%S UTC": moment.astimezone(UTC).strftime(form),
)
