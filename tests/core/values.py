"""Seeded types and values. Run as a module, it reads what another process stored, and answers with its own keys."""

import dataclasses
import enum
import json
import random
import sys
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic

from queuety_async import Job
from queuety_async.core.payload import decode, fingerprint

VALUES_PER_TYPE = 6
PARIS = ZoneInfo("Europe/Paris")


class Rate(float, enum.Enum):
    LOW = 0.5
    HIGH = 2.0


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


NOON = datetime(2027, 3, 27, 12, tzinfo=PARIS)
TIMES = [NOON, NOON.astimezone(UTC), NOON.astimezone(timezone(timedelta(hours=-3))), NOON + timedelta(days=1)]
# The pools are small, and spell some values in two ways, so that equal values come up often.
HASHABLE = {
    int: [0, 1, 2**70],
    float: [1, 1.0, 0.0, -0.0, 2.5],
    str: ["", "a", "b/~\0é", '"$queuety'],
    bool: [True, False],
    bytes: [b"", b"abc"],
    Decimal: [Decimal("1.10"), Decimal("1.1"), Decimal(100), Decimal("1E+2")],
    UUID: [UUID(int=1), UUID(int=2)],
    date: [date(2027, 1, 2), date(2028, 2, 29)],
    timedelta: [timedelta(0), timedelta(days=1.5)],
    datetime: TIMES,
    Path: [Path("a"), Path("a/b")],
    Rate: list(Rate),
    Colour: list(Colour),
}
JSON = [None, 2, 2.0, "a", [], {}, [[]], [{}], {"a": 2, "b": []}, {"b": [], "a": 2}]
LEAVES = {**HASHABLE, Any: JSON, pydantic.JsonValue: JSON, pydantic.AwareDatetime: TIMES}


class Shape(NamedTuple):
    kind: Any
    make: Any  # A function from a `Random` to a value of the type.


class Shapes:
    """Makes types. Within a model they are those that pydantic itself can read and tell apart."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0

    def any(self, depth, in_model=False):
        if depth == 0:
            return self.leaf(LEAVES)
        makers = [self.record, self.record, self.collection, self.optional, *([] if in_model else [self.union])]
        return self.random.choice(makers)(depth - 1, in_model)

    def leaf(self, pools):
        kind = self.random.choice(list(pools))
        return Shape(kind, lambda r: r.choice(pools[kind]))

    def optional(self, depth, in_model):
        inner = self.record(depth, in_model)
        return Shape(inner.kind | None, lambda r: r.choice([None, inner.make(r)]))

    def union(self, depth, in_model):
        """Records with the very same fields, and perhaps two scalars that are both written as strings."""
        fields = self.fields(depth, in_model=True)
        first, second = (self.record(depth, in_model, fields) for _ in range(2))
        if self.random.random() < 0.5:
            return Shape(first.kind | second.kind, lambda r: r.choice([first, second]).make(r))
        scalars = [UUID(int=1), str(UUID(int=1))]
        return Shape(first.kind | str | UUID, lambda r: r.choice([first.make(r), *scalars]))

    def collection(self, depth, in_model):
        item, member = self.any(depth, in_model), self.leaf(HASHABLE)
        key = self.leaf({kind: HASHABLE[kind] for kind in (str, int, date, datetime, Colour)})

        def some(shape, r):
            return [shape.make(r) for _ in range(r.randrange(4))]

        return self.random.choice(
            [
                Shape(list[item.kind], lambda r: some(item, r)),
                Shape(tuple[item.kind, ...], lambda r: tuple(some(item, r))),
                Shape(tuple[member.kind, item.kind], lambda r: (member.make(r), item.make(r))),
                Shape(set[member.kind], lambda r: set(some(member, r))),
                Shape(frozenset[member.kind], lambda r: frozenset(some(member, r))),
                Shape(dict[key.kind, item.kind], lambda r: {k: item.make(r) for k in some(key, r)}),
            ]
        )

    def fields(self, depth, in_model):
        return {name: self.any(depth, in_model) for name in ["first_one", "second"][: self.random.randint(1, 2)]}

    def record(self, depth, in_model, fields=None):
        libraries = ["dataclass", "pydantic"] + ([] if in_model else ["attrs", "msgspec", "tuple", "dict"])
        library = self.random.choice(libraries[:4] if fields else libraries)
        fields = fields or self.fields(depth, in_model or library == "pydantic")
        self.count += 1
        cls = self.define(library, f"Record{self.count}", {name: shape.kind for name, shape in fields.items()})

        def make(r):
            values = {name: shape.make(r) for name, shape in fields.items()}
            if library == "pydantic":
                return cls(**values, **r.choice([{}, {"note": None}, {"note": "x"}, {"extra": 1}, {"extra": 2}]))
            return cls(**values)

        return Shape(cls, make)

    def define(self, library, name, kinds):
        flag = self.random.random() < 0.5
        match library:
            case "dataclass":
                return dataclasses.make_dataclass(name, kinds.items(), frozen=flag, slots=flag)
            case "attrs":
                return attrs.define(type(name, (), {"__annotations__": kinds}), frozen=flag)
            case "msgspec":
                tag, array_like = self.random.choice([(None, False), (True, False), (True, True)])
                return msgspec.defstruct(
                    name, kinds.items(), rename="camel", tag=tag, array_like=array_like, frozen=flag
                )
            case "tuple":
                return NamedTuple(name, list(kinds.items()))
            case "dict":
                return TypedDict(name, kinds)
        config = pydantic.ConfigDict(extra="allow", frozen=flag, populate_by_name=True)
        if flag:
            config["alias_generator"] = str.upper
        fields = {field: (kind, ...) for field, kind in kinds.items()}
        return pydantic.create_model(name, __config__=config, note=(str | None, None), **fields)


def case(seed):
    """A type, a job class with one field of it, and some values."""
    shape = Shapes(seed).any(depth=1 + seed % 3)
    carrier = type(Job)("Carrier", (Job,), {"__annotations__": {"value": shape.kind}})
    return shape.kind, carrier, [shape.make(random.Random(f"{seed} {n}")) for n in range(VALUES_PER_TYPE)]


def hidden(value):
    """What `==` overlooks: the zones, the set fields and the classes within a value."""
    if isinstance(value, datetime):
        return getattr(value.tzinfo, "key", None), value.utcoffset()
    if isinstance(value, pydantic.BaseModel):
        return sorted(value.model_fields_set), [hidden(part) for _, part in value]
    if isinstance(value, dict):
        return [(hidden(key), hidden(part)) for key, part in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(repr(hidden(member)) for member in value)
    if isinstance(value, list | tuple):
        return type(value), [hidden(item) for item in value]
    if names := getattr(value, "__match_args__", None):
        return [hidden(getattr(value, name)) for name in names]
    return float if type(value) is int else type(value)


def read_elsewhere(seed, stored):
    kind, carrier, values = case(seed)
    for value, (payload, result) in zip(values, stored, strict=True):
        for read in decode(carrier, payload).value, decode(kind, result):
            assert read == value and hidden(read) == hidden(value), (seed, value, read)
        assert fingerprint(decode(carrier, payload)) == fingerprint(carrier(value)), (seed, value)
    return [fingerprint(carrier(value)).hex() for value in values]


if __name__ == "__main__":
    print(json.dumps([read_elsewhere(seed, stored) for seed, stored in json.load(sys.stdin)]))
