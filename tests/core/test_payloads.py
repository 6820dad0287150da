"""A handler gets just the fields that were dispatched, or the dispatch is refused."""

import enum
import math
import sys
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queuety_async import Job, PayloadError, current_job
from queuety_async.core.options import ClassOptions
from queuety_async.core.payload import MAX_BYTES, MAX_DEPTH, decode, encode_job, encode_value, fingerprint, return_type

from .values import Rate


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


def arrived(kind, value):
    """The value as a handler gets it, having checked that it comes back the same as a result."""
    job = job_with(kind, value)
    read = decode(type(job), encode_job(job)).value
    assert read == decode(kind, encode_value(value, kind))
    return read


@dataclass(frozen=True)
class Paid:
    cents: int


@dataclass(frozen=True)
class Refunded:
    cents: int


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Aliased(pydantic.BaseModel):
    read: int = pydantic.Field(0, validation_alias="in")
    written: int = pydantic.Field(0, serialization_alias="out")


class Patch(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None
    id: UUID = pydantic.Field(default_factory=uuid4)
    _note: str = ""


class Host(pydantic.BaseModel):
    address: IPv4Address
    url: pydantic.HttpUrl
    ports: deque[int]


T = TypeVar("T")


@dataclass
class Page(Generic[T]):
    items: list[T]


@dataclass
class Tree:
    branches: "list[Tree | Paid | Refunded]"


PARIS = ZoneInfo("Europe/Paris")
EVE = datetime(2027, 3, 27, 12, tzinfo=PARIS)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Paid | Refunded, Refunded(1)),
        (list[Paid] | list[Refunded], [Refunded(1)]),
        (frozenset[Paid | Refunded], frozenset({Paid(1), Refunded(1)})),
        (Cat | Dog | None, Dog()),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], Dog()),
        (Annotated[Paid | Refunded, ["unhashable"]], Refunded(1)),
        (date | datetime, EVE),
        (Path | str, "a"),
        (pydantic.AwareDatetime, EVE),
        (pydantic.JsonValue, {"a": [1, None]}),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/")),
        (pydantic.RootModel[list[datetime]], pydantic.RootModel[list[datetime]]([EVE])),
        (list[Aliased], [Aliased(**{"in": 1}, written=2)]),
        (Host, Host(address="192.0.2.1", url="https://example.com/", ports=[1])),
        (dict[Rate, Rate], {Rate.LOW: Rate.HIGH}),
        (Literal[Colour.RED], Colour.RED),
        (Page[Paid | Refunded], Page([Refunded(1)])),
        (Tree, Tree([Tree([Refunded(1)])])),
        (dict[str, int], {"$queuety": 1}),
        (dict[str, datetime], {"$value": EVE}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_ordinary_types_are_accepted_and_have_a_key(kind, value):
    assert arrived(kind, value) == value
    assert fingerprint(job_with(kind, value)) == fingerprint(job_with(kind, arrived(kind, value)))


def test_a_model_keeps_its_set_fields_and_its_generated_defaults():
    patch = Patch(name="x")
    assert arrived(Patch, patch).model_dump(exclude_unset=True) == {"name": "x"}
    assert arrived(Patch, patch).id == patch.id
    assert arrived(Patch, Patch(email=None)).model_dump(exclude_unset=True) == {"email": None}


def test_a_time_keeps_its_zone_over_a_clock_change():
    assert (arrived(datetime, EVE) + timedelta(days=1)).isoformat() == "2027-03-28T12:00:00+02:00"
    assert arrived(time, time(9, tzinfo=PARIS)).tzinfo is PARIS
    assert arrived(Page[datetime], Page([EVE])).items[0].tzinfo is PARIS
    repeated = [datetime(2027, 10, 31, 2, 30, fold=fold, tzinfo=PARIS) for fold in (0, 1)]
    for at in *repeated, datetime(2027, 3, 28, 2, 30, tzinfo=PARIS):
        assert arrived(datetime, at).isoformat() == at.isoformat()


def test_post_init_sees_the_zone():
    class Remind(Job):
        at: datetime

        def __post_init__(self):
            self.next = self.at + timedelta(days=1)

    assert decode(Remind, encode_job(Remind(EVE))).next.isoformat() == "2027-03-28T12:00:00+02:00"


def test_a_union_survives_reordering_and_json_without_a_note_is_read_only_if_it_is_clear():
    text = encode_job(job_with(Paid | Refunded, Refunded(1)))
    assert decode(type(job_with(Refunded | Line | Paid, None)), text).value == Refunded(1)
    assert decode(Paid | Line, '{"price": "2"}') == Line(Decimal(2))
    with pytest.raises(PayloadError, match="any of Paid, Refunded"):
        decode(Paid | Refunded, '{"cents": 1}')
    with pytest.raises(PayloadError, match=r"got `Refunded` - at `\$.value`"):
        decode(type(job_with(Paid | Line, None)), text)


def test_an_attribute_that_is_not_a_field_is_refused():
    class Purge(Job):
        dry_run = False

        def __init__(self):
            self.dry_run = True

    patch = Patch()
    patch._note = "kept only here"
    for job, name in (
        (Purge(), "dry_run"),
        (job_with(Purge, Purge()), "value.dry_run"),
        (job_with(Patch, patch), "value._note"),
    ):
        with pytest.raises(PayloadError, match=f"`{name}` is not a field"):
            encode_job(job)


def test_what_a_job_works_out_for_itself_is_not_refused():
    class Sum(Job):
        count: int

        def __post_init__(self):
            self.token = object()

        @cached_property
        def double(self):
            return 2 * self.count

    job = Sum(2)
    job.client = job.double
    assert encode_job(job) == '{"count":2}'


@pytest.mark.parametrize("keyword", ClassOptions.__annotations__)
def test_a_class_keyword_in_the_body_is_refused_unless_it_is_a_field(keyword):
    with pytest.raises(TypeError, match=rf"`{keyword}` in the body .* `class Bill\(Job, {keyword}=1\)`"):
        type(Job)("Bill", (Job,), {keyword: 1})
    cls = type(Job)("Bill", (Job,), {keyword: 1, "__annotations__": {keyword: int}})
    assert encode_job(cls()) == f'{{"{keyword}":1}}'


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Earlier versions evaluate annotations at once.")
def test_a_field_may_name_a_type_that_is_defined_further_down():
    class Ship(Job):
        parcel: Parcel  # noqa: F821

    @dataclass
    class Parcel:
        grams: int

    assert decode(Ship, encode_job(Ship(Parcel(5)))) == Ship(Parcel(5))


@pytest.mark.parametrize(
    ("kind", "value", "read"),
    [
        (Any, (Paid(1), EVE), [{"cents": 1}, "2027-03-27T12:00:00+01:00"]),
        (Any, {"$queuety": {}}, {"$queuety": {}}),
        (dict[str, Any], {"day": date(2027, 1, 2)}, {"day": "2027-01-02"}),
        (list[Paid], (Paid(1),), [Paid(1)]),
        (Paid, {"cents": 1}, Paid(1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_may_turn_to_or_from_plain_json(kind, value, read):
    assert decode(kind, encode_value(value, kind)) == read


def test_a_result_is_plain_json_to_a_reader_without_its_type():
    assert encode_value("seven", int) == '"seven"'
    assert decode(Any, encode_value([EVE], list[datetime])) == ["2027-03-27T12:00:00+01:00"]
    assert decode(Any, encode_value(Refunded(1), Paid | Refunded)) == {"cents": 1}


@pytest.mark.parametrize(("kind", "value"), [(Paid, Refunded(1)), (Secretive, Secretive(token="hunter2"))])
def test_a_result_that_would_arrive_as_another_value_is_refused(kind, value):
    with pytest.raises(PayloadError, match=r"`result.*would arrive as"):
        encode_value(value, kind)


def test_a_return_type_is_found_though_a_parameter_s_type_is_undefined():
    def refund(order: "Undefined") -> "list[Refunded]": ...  # noqa: F821

    assert return_type(refund) == return_type(partial(refund, 1)) == list[Refunded]
    assert return_type(lambda: 1) is Any


def test_classes_of_one_name_in_a_union_are_told_apart():
    old, new = (dataclass(type("Event", (), {"__module__": module})) for module in ("v1", "v2"))
    assert type(arrived(old | new, new())) is new
    assert fingerprint(job_with(old | new, old())) != fingerprint(job_with(old | new, new()))


class Early(pydantic.BaseModel):
    late: "Late"


class Late(pydantic.BaseModel):
    at: datetime


def test_a_zone_is_kept_in_a_model_that_was_read_before_it_was_first_made():
    decode(Early, '{"late": {"at": "2027-01-02T00:00:00Z"}}')
    assert arrived(Early, Early(late=Late(at=EVE))).late.at.tzinfo is PARIS
