"""The bytes from which a payload's unique key is made.

Stored keys and the default names of schedules depend on these bytes, so they must not change between versions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple

import msgspec

from . import kinds
from .parts import SCALARS, parts_of, with_parts
from .readers import msgspec_decoder
from .text import write


class _Slot(NamedTuple):
    """What the declared types say about one part of a value."""

    kind: Any  # `Any` where several types are allowed.
    # Within a union that JSON cannot tell apart, the name of a part's class counts, and this gives it.
    naming: Callable[[type], str] | None = None
    in_model: bool = False  # Pydantic tells the members of its unions apart by their JSON.


_ANY = _Slot(Any)
# These are written alike wherever they stand.
_SELF_EVIDENT = SCALARS - {bytes}


def fingerprint(value: Any) -> bytes:
    """The same bytes for equal values, in any process, and different bytes for unequal values of one declared type."""
    return repr(_canonical(value, _ANY)).encode()


@kinds.per_kind
def _slot_for(kind: Any) -> _Slot:
    members = [member for member in kinds.members_of(kind) if member is not NoneType]
    if len(members) == 1:
        return _Slot(members[0])
    if msgspec_decoder(kind):
        return _Slot(Any)
    # A script's module has two names, so the module counts only where two classes are named alike.
    classes = {cls for cls in map(kinds.class_of, kinds.kinds_within(kind)) if isinstance(cls, type)}
    return _Slot(Any, _short_name if len(set(map(_short_name, classes))) == len(classes) else repr)


def _short_name(cls: type) -> str:
    return cls.__qualname__


def _slots_within(value: Any, slot: _Slot) -> Callable[[Any], _Slot]:
    """A function that gives the slot of each of a value's parts, by its key."""
    cls: type = type(value)
    if slot is _ANY and cls in (dict, list):
        return lambda key: _ANY
    kind = cls if kinds.field_names(cls) is not None and kinds.class_of(slot.kind) is not cls else slot.kind
    in_model = slot.in_model or kinds.is_model(cls)

    def slot_at(key: Any) -> _Slot:
        inner = _slot_for(kinds.item_kind(kind, key))
        found = _Slot(inner.kind, slot.naming or (None if in_model else inner.naming), in_model)
        return _ANY if found == _ANY else found

    return slot_at


def _class_name(value: Any, slot: _Slot) -> str | None:
    if not slot.naming or type(value) in _SELF_EVIDENT or isinstance(value, list | dict):
        return None
    return "set" if isinstance(value, set | frozenset) else slot.naming(type(value))


def _canonical(value: Any, slot: _Slot) -> Any:
    form = _canonical_form(value, slot)
    return (name, form) if slot.naming and (name := _class_name(value, slot)) else form


def _canonical_form(value: Any, slot: _Slot) -> Any:
    if (parts := parts_of(value)) is None:
        return _write_scalar(value)
    if isinstance(value, msgspec.Struct) or hasattr(value, "__attrs_attrs__"):
        return write(_in_order(value, slot))
    slot_at = _slots_within(value, slot)
    forms = [
        (key, _write_scalar(part) if type(part) in _SELF_EVIDENT else _canonical(part, slot_at(key)))
        for key, part in parts.items()
    ]
    if isinstance(value, set | frozenset):
        return sorted(repr(form) for _, form in forms)
    items = sorted([(_write_scalar(key), form) for key, form in forms], key=itemgetter(0))
    # A list's form is that of a dict of its indexes. Where either may stand, a dict that looks like one is marked.
    if isinstance(value, Mapping) and (not value or 0 in value) and not kinds.is_subclass(slot.kind, Mapping):
        return "dict", items
    return items


def _in_order(value: Any, slot: _Slot) -> Any:
    """A struct or an attrs class counts as its JSON. Return one whose JSON is the same for all that equal it."""
    if not (parts := parts_of(value)):
        if slot.kind is float and type(value) in (int, float):
            return value + 0.0  # This also turns -0.0 into 0.0.
        return msgspec.Raw(_write_scalar(value)) if parts is None and _has_other_forms(value) else value
    ordered, slot_at = {}, _slots_within(value, slot)
    for key, part in parts.items():
        inner = slot if type(part) is str else slot_at(key)
        name = _class_name(part, inner)
        ordered[key] = {f"${name}": _in_order(part, inner)} if name else _in_order(part, inner)
    if isinstance(value, Mapping):
        return {_normal(key): ordered[key] for key in sorted(ordered, key=_write_scalar)}
    if kinds.is_model(type(value)):
        aliases = {name: field.serialization_alias for name, field in type(value).model_fields.items()}
        return {aliases.get(name) or name: part for name, part in ordered.items()}
    if kinds.field_names(type(value)) is not None:
        return with_parts(value, ordered)
    return sorted(ordered.values(), key=write) if isinstance(value, set | frozenset) else list(ordered.values())


def _has_other_forms(value: Any) -> bool:
    return type(value) is float or type(value) not in SCALARS


def _write_scalar(value: Any) -> bytes:
    try:
        return write(value if type(value) in (str, int) else _normal(value))
    except TypeError:
        return write(str(value))  # Only a pydantic model can hold it, as one can an IP address.


def _normal(value: Any) -> Any:
    """One of the ways to write a value that has several."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(UTC)
    if isinstance(value, time) and value.utcoffset() is not None:
        return datetime.combine(date(2000, 1, 2), value).astimezone(UTC).timetz()
    if isinstance(value, Decimal) and value.is_finite():
        return _without_trailing_zeros(value)
    return value


def _without_trailing_zeros(number: Decimal) -> Decimal:
    """`normalize()` would round to the caller's precision, and write 100 as 1E+2."""
    if not number:
        return Decimal(0)
    sign, digits, exponent = number.as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")
    power = int(exponent) + len(digits) - len(significant)
    text = significant + "0" * power if 0 <= power <= 100 else f"{significant}E{power}"
    return Decimal("-" * sign + text)
