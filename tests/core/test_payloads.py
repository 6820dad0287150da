"""A handler gets just the fields that were dispatched, or the dispatch is refused."""

import enum
import math
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queuety_async import Job, PayloadError, current_job
from queuety_async.core.payload import MAX_BYTES, MAX_DEPTH, decode, encode_job


class Colour(enum.Enum):
    RED = "red"


@dataclass(eq=False)
class Box:
    size: tuple[int, int]


@dataclass(frozen=True)
class Line:
    price: Decimal


class Customer(pydantic.BaseModel, strict=True):
    id: UUID
    full_name: str = pydantic.Field(alias="fullName")
    since: datetime


class Secretive(pydantic.BaseModel):
    token: pydantic.SecretStr


class Everything(Job):
    when: datetime
    day: date
    span: timedelta
    id: UUID
    colour: Colour
    blob: bytes
    path: Path
    tags: set[str]
    pair: tuple[int, str]
    lines: list[Line]
    by_id: dict[int, Line]
    customer: Customer
    big: int
    maybe: Customer | None = None
    mode: Literal["a", "b"] = "a"
    _private: list[int] = field(default_factory=lambda: [1])

    async def handle(self):
        current_job().app.state.got = self


async def test_fields_reach_the_handler_with_their_types(app):
    job = Everything(
        datetime.now(UTC), date(2027, 1, 2), timedelta(days=1.5), uuid4(), Colour.RED, b"\0\xff", Path("a/b"),
        {"x", "\0é"}, (1, "one"), [Line(Decimal("1.10"))], {3: Line(Decimal(2))},
        Customer(id=uuid4(), fullName="A. Customer", since=datetime.now(UTC)), 2**70,
    )  # fmt: skip
    await job.dispatch()
    await app.worker().drain()
    assert app.state.got == job
    assert str(app.state.got.lines[0].price) == "1.10"


def job_with(kind, value):
    return type(Job)("Carrier", (Job,), {"__annotations__": {"value": kind}})(value)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (int, "7", r"Expected `int`, got `str` - at `\$.value`"),
        (int, True, "Expected `int`, got `bool`"),
        (list[Line], [Line("dear")], r"value\[0\].price"),
        (str, b"text", "`value` is the bytes .* as the str"),
        (str, uuid4(), "`value` is the UUID"),
        (datetime, "2027-01-02T00:00:00Z", "`value` is the str .* as the datetime"),
        (dict[str, Any], {"at": date(2027, 1, 2)}, "`value.at` is the date"),
        (dict, {1: "a"}, "`value` is the dict"),
        (float, math.nan, "`value` is nan"),
        (float | None, math.inf, "`value` is inf"),
        (Any, {"a": [math.nan]}, "`value.a.0` is nan"),
        (Decimal, Decimal("NaN"), "`value` is the Decimal"),
        (str, "\ud800", "field `value`.*surrogates"),
        (Any, object(), "field `value`: a object cannot be stored"),
        (Secretive, Secretive(token="hunter2"), "`value.token`"),
        (str, "x" * MAX_BYTES, "over the limit of 2,097,152"),
        (Any, nested(MAX_DEPTH), "nested over 100 deep"),
        (Any, nested(100_000), "nested over 100 deep"),
        (Any, circular(), "contains itself"),
        ("Unknown", 1, "'Unknown' is not defined"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_arrive_intact_is_refused(kind, value, message):
    with pytest.raises(PayloadError, match=message) as raised:
        encode_job(job_with(kind, value))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (float, 2),
        (Box, Box((1, 2))),
        (str, '[{"\\' * 500),
        (Any, nested(MAX_DEPTH - 2)),
        (datetime, datetime(2027, 11, 7, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York"))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_harmless_differences_are_accepted(kind, value):
    assert '"value":' in encode_job(job_with(kind, value))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.dates(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=6,
)


@given(json_values)
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
def test_any_value_is_kept_exactly_or_refused(value):
    job = job_with(Any, value)
    try:
        text = encode_job(job)
    except PayloadError as error:
        assert "value" in str(error)
    else:
        assert decode(type(job), text).value == value
