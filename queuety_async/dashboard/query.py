"""Reads a request's query string. Anything that is not valid raises `ValueError`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from starlette.requests import Request

from ..admin import JobFilter
from ..admin.times import read_moment
from ..core.checks import MAX_COUNT, whole_number

# The query parameters that select jobs. Each has the name of its field in `JobFilter`, unless it is renamed here.
_RENAMED = {"text": "q", "limit_key": "limit"}
_FIELDS = (
    *("text", "status", "queue", "name", "name_contains", "where", "tenant", "no_tenant", "order_key", "flow"),
    *("worker", "limit_key", "limit_kind", "error", "error_type", "error_place", "since", "until"),
)


def text(request: Request, name: str) -> str | None:
    return request.query_params.get(name) or None


def number(request: Request, name: str) -> int | None:
    value = text(request, name)
    if value is not None and not value.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return None if value is None else int(value)


def offset_of(request: Request) -> int:
    return whole_number("offset", number(request, "offset") or 0, 0, MAX_COUNT)


def filter_params(request: Request) -> dict[str, Any]:
    """The parameters that select jobs, as they were typed. `where` is a list, and statuses are joined by commas."""
    params: dict[str, Any] = {}
    for name in (_RENAMED.get(field, field) for field in _FIELDS):
        if values := [value for value in request.query_params.getlist(name) if value.strip()]:
            params[name] = values if name == "where" else ",".join(values) if name == "status" else values[-1]
    return params


def limit_named(request: Request) -> dict[str, Any]:
    """The arguments by which `Admin` names one limit."""
    window = text(request, "window")
    try:
        seconds = None if window is None else float(window)
    except ValueError:
        raise ValueError(f"window must be a number of seconds, not {window!r}") from None
    return {"key": text(request, "key") or "", "kind": text(request, "kind"), "window": seconds}


@dataclass(frozen=True)
class ShownFilter:
    """A page's filter, and the query parameters that it came from, which the page's links and buttons pass on."""

    matching: JobFilter
    params: dict[str, Any]

    @classmethod
    def of(cls, request: Request) -> ShownFilter:
        params = filter_params(request)
        names = {field: _RENAMED.get(field, field) for field in _FIELDS}
        given = {field: _condition(request, field, params[name]) for field, name in names.items() if name in params}
        return cls(JobFilter(**given), params)

    def changed(self, **params: object) -> dict[str, Any]:
        """The parameters with these set, or removed by None."""
        return self.params | params

    def pinned(self) -> dict[str, Any]:
        """The parameters, with a time such as "15m" replaced by the moment that it stood for."""
        since, until = self.matching.since, self.matching.until
        return self.changed(since=since and since.isoformat(), until=until and until.isoformat())

    def chips(self) -> list[tuple[str, dict[str, Any]]]:
        """Each condition in words, and the parameters that are left without it."""
        return [(words, self._without(field, value)) for field, value, words in self.matching.phrases()]

    @property
    def any_status(self) -> JobFilter:
        return replace(self.matching, status=None)

    def _without(self, field: str, value: object) -> dict[str, Any]:
        if field == "where":
            return self.changed(where=[each for each in self.params["where"] if each != value])
        if field == "limit_key":
            return self.changed(limit=None, limit_kind=None)
        return self.changed(**{_RENAMED.get(field, field): None})


def _condition(request: Request, field: str, value: Any) -> Any:
    match field:
        case "status":
            return value.split(",")
        case "no_tenant":
            return bool(number(request, field))
        case "flow" | "worker":
            return number(request, field)
        case "since" | "until":
            return read_moment(field, value.strip())
        case "text" | "error" | "name_contains":
            return value.strip()  # What is pasted often brings a space along.
    return value
