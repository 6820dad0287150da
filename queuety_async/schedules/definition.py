"""What a schedule is: a name, a rule and a job. Declared and stored schedules are checked and sent alike."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b
from typing import Any, cast
from zoneinfo import ZoneInfo

import msgspec

from ..client.rows import Options, Row, Settings
from ..core.checks import Duration, known_options, name_of
from ..core.job import Job
from ..core.options import DispatchOptions, SharedOptions
from ..core.payload import fingerprint
from .rules import Rule, rule_of

# This matches a date, with or without a time, as JSON and str() write it.
_DATE = re.compile(rb"\d{4}-\d\d-\d\d([T ]\d\d:[\d:.]+(Z|[+-]\d\d:\d\d)?)?")


class TickOptions(SharedOptions, total=False):
    """The keywords that say when a schedule ticks, and how its job is dispatched. `every` is seconds or a timedelta."""

    cron: str | None
    timezone: str | ZoneInfo | None
    every: Duration | None
    unique: bool | str | None


class ScheduleOptions(TickOptions, total=False):
    """The keywords of `Queuety.schedule`."""

    name: str | None


class RuleTick(msgspec.Struct, omit_defaults=True):
    """A rule and its `following` tick, as the SQL type rule_tick. A stored schedule's tick leaves the job out."""

    name: str
    rule: str
    following: datetime
    settings: Settings | None = None
    payload: str | None = None


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@dataclass(frozen=True)
class Definition:
    name: str
    rule: Rule
    row: Row

    def tick_after(self, moment: datetime) -> RuleTick:
        return RuleTick(self.name, self.rule.text, self.rule.after(moment), *self.row)


def checked(job: Job, options: TickOptions) -> tuple[Rule, Row]:
    """The rule and the job's row. Raises `ValueError`, `TypeError` or `PayloadError`."""
    known_options("a schedule", options, TickOptions)
    rest: dict[str, Any] = dict(options)
    rule = rule_of(rest.pop("cron", None), rest.pop("every", None), rest.pop("timezone", None))
    row = Options(cast(DispatchOptions, rest)).row(job, None)
    if row.settings.expires_at is not None:
        raise ValueError("a schedule's expires must be a duration, which counts from each tick, and not a datetime")
    return rule, row


class Declarations:
    """The schedules in one app's code."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[str, str], Definition] = {}
        """The key is a name and a rule's text. The dict is replaced on a change, so a reader may keep it."""
        self._names_given: dict[str, list[bytes]] = {}

    def add(self, job: Job, options: ScheduleOptions) -> None:
        known_options("schedule", options, ScheduleOptions)
        rest = options.copy()
        given_name = rest.pop("name", None)
        rule, row = checked(job, rest)
        name = self._default_name(job, options) if given_name is None else name_of("name", given_name)
        if (name, rule.text) in self.by_key or (given_name and name in self):
            raise ValueError(f"the schedule {name!r} is already declared: remove one, or give it another name=")
        self.by_key = self.by_key | {(name, rule.text): Definition(name, rule, row)}

    def __contains__(self, name: str) -> bool:
        return any(name == declared for declared, _ in self.by_key)

    def _default_name(self, job: Job, options: ScheduleOptions) -> str:
        """A name that is equal in every process, and differs for another payload, queue, tenant or order key.

        Dates are left out, since one such as `date.today()` depends on when the process started. Jobs that
        differ only in their dates are numbered in the order of their declarations.
        """
        queue, keys = options.get("queue"), [options.get("tenant"), options.get("in_order")]
        if not vars(job) and queue is None and not any(keys):
            return job.__job__.name
        identity = fingerprint([job, queue, *keys] if any(keys) else [job, queue])
        name = f"{job.__job__.name}#{blake2b(_DATE.sub(b'', identity), digest_size=6).hexdigest()}"
        namesakes = self._names_given.setdefault(name, [])
        if identity not in namesakes:
            namesakes.append(identity)
        return name if identity == namesakes[0] else f"{name}-{namesakes.index(identity) + 1}"
