"""What version 0.1.0 stored is still read, and still has the same unique key. That version wrote the JSON file."""

import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest

from queuety_async import Job
from queuety_async.core.payload import decode, fingerprint

from .values import NOON, Colour


@dataclass
class Line:
    price: Decimal
    weight: float


@attrs.define
class Box:
    weight: float
    at: datetime


class Parcel(msgspec.Struct, tag=True, rename="camel", omit_defaults=True):
    the_box: Box
    labels: list[str] = []


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")
    email: str | None = None
    tags: set[int] = set()


BOX = Box(2.0, datetime(2027, 1, 2, tzinfo=UTC))
VALUES = {
    "scalars": (tuple[int, float, str, bool, bytes, None], (2**70, 2.0, "é\0", True, b"\xff", None)),
    "times": (tuple[datetime, datetime, date, timedelta], (NOON, datetime(2027, 1, 2), date(2027, 1, 2), timedelta(1))),
    "names": (tuple[UUID, Path, Colour], (UUID(int=1), Path("a/b"), Colour.RED)),
    "empty": (tuple[dict[str, Any], dict | None, list[int], set[int]], ({}, {}, [], set())),
    "untyped": (Any, {"b": [1, 2.0, []], "a": None}),
    "set": (set[str], {"a", "b", "c"}),
    "union": (int | str | list[int], [1]),
    "dataclass": (dict[int, Line], {0: Line(Decimal("19.99"), 1.0), 10: Line(Decimal(100), 0.5)}),
    "attrs": (Box, BOX),
    "msgspec": (list[Parcel], [Parcel(BOX), Parcel(BOX, ["b", "a"])]),
    "pydantic": (list[Customer | None], [Customer(fullName="A"), Customer(fullName="B", email=None, tags={2, 1})]),
}


def job_for(name):
    kind, value = VALUES[name]
    return type(Job)("Carrier", (Job,), {"__annotations__": {"value": kind}})(value)


@pytest.mark.parametrize("name", VALUES)
def test_a_stored_job_is_read_and_keeps_its_key(name):
    stored, job = json.loads(Path(__file__).with_name("stored_values.json").read_text())[name], job_for(name)
    assert decode(type(job), stored["payload"]) == job
    assert decode(VALUES[name][0], stored["result"]) == job.value
    assert fingerprint(job).decode() == stored["key"]
    assert fingerprint([job, None]).decode() == stored["schedule"]
