"""What a process sends to the limits' SQL, and what it reads back. Fields have the names that the SQL gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from asyncpg import Record

from ..core.checks import printable
from ..core.gates import Gate, GateState
from ..postgres.arrays import array_text

MAX_KEY = 300

Answer = Record | dict[str, Any]
"""The OUT arguments of a procedure, by name."""


class Definition(msgspec.Struct, omit_defaults=True, gc=False):
    """A gate, as it is stored. A line also keeps the `reason` to show for it."""

    id: int
    kind: str
    key: str
    capacity: int | None = None
    span: float | None = None
    decay: float | None = None
    expires: float | None = None
    policy: dict[str, Any] | None = None
    amount: int | None = None
    reason: str | None = None
    # The rest is for the terms of an ask, where `cost` is that of the first request.
    priority: int | None = None
    cost: int | None = None
    wants_advance: bool = False

    @classmethod
    def of(cls, gate: Gate) -> Definition:
        kind, key = printable(gate.kind, 100), printable(gate.key, MAX_KEY)
        return cls(gate.id, kind, key, gate.limit, gate.window, gate.decay, gate.expires, gate.policy)


class Report(msgspec.Struct, omit_defaults=True, gc=False):
    """What has happened at one gate since the last statement. `held` is a level, so it can be sent again."""

    id: int
    held: int | None = None
    counted: int = 0
    counted_at: float | None = None
    successes: int = 0
    failures: int = 0
    close_for: float | None = None
    back_off: float | None = None
    longest_pause: float | None = None
    need: Definition | None = None  # This is given if the gate may have to learn something, or may have no row.
    charged_at: float | None = None  # The answer sets this to the server's time, by which a charge is settled.

    @property
    def has_lesson(self) -> bool:
        """Whether it has more to tell than a level and a count."""
        return bool(self.need or self.successes or self.failures or self.close_for or self.back_off)


class Parking(msgspec.Struct, omit_defaults=True):
    """A line, and the first job that joins it. A caller's line has no job, queue or name."""

    id: int
    gate: int
    priority: int
    tenant: str
    gates: list[int]
    capacities: list[int | None]
    needs: list[Definition]
    queue: str | None = None
    name: str | None = None
    first_job: int | None = None
    costs: list[int] | None = None


class Settlement(msgspec.Struct, gc=False):
    gate: int
    charged_at: float
    change: int


class Errands(msgspec.Struct, omit_defaults=True):
    """The rarer parts of a request. limits.sql describes them."""

    parkings: list[Parking] = []
    settlements: list[Settlement] = []
    withdrawn: list[int] = []
    shortened: list[int] = []
    outdated: list[int] = []
    rechecks: list[int] = []
    looks: list[int] = []
    sweep: bool = False
    collect: bool = False


class ReportColumns(NamedTuple):
    """Here and in `AskColumns`, numbers go as `array_text`. wire.sql describes the fields."""

    ids: str
    levels: str
    counts: str
    times: str
    lessons: str | None

    @classmethod
    def of(cls, reports: list[Report]) -> ReportColumns:
        return cls(
            array_text([report.id for report in reports]),
            array_text([report.held for report in reports]),
            array_text([report.counted for report in reports]),
            array_text([report.counted_at for report in reports]),
            to_json([report for report in reports if report.has_lesson]),
        )


class AskColumns(NamedTuple):
    terms: str | None
    ids: str
    keys: list[str]
    term_numbers: str
    numbers: str
    amounts: str
    requests: str
    choices: str
    costs: str


class LimitsArguments(msgspec.Struct):
    """The arguments of run_limits()."""

    reports: ReportColumns | None = None
    asks: AskColumns | None = None
    errands: str | None = None


class Grant(msgspec.Struct):
    """Room for some jobs of a line, or with a job of None for its caller. They may not start before `not_before`."""

    line: int
    needs: list[Definition]
    jobs: list[int | None]
    costs: list[list[int] | None]
    not_before: float | None


read_grants = msgspec.json.Decoder(list[Grant]).decode
read_advances = msgspec.json.Decoder(dict[int, int]).decode
read_states = msgspec.json.Decoder(dict[int, GateState]).decode
_encode = msgspec.json.Encoder().encode


def to_json(value: Sequence[object] | Errands) -> str | None:
    """The JSON of a value, or None if it is empty."""
    data = _encode(value)
    return data.decode() if len(data) > 2 else None
