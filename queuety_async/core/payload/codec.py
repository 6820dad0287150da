"""Stores a job or a result, having checked that it will be read back as it was given."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, overload

import msgspec

from ..checks import printable
from ..errors import PayloadError
from . import kinds
from .compare import difference, find_nan
from .notes import PREFIX, Notes, attach, detach, restore, take_notes
from .parts import SCALARS, parts_of
from .readers import STORED, Place, read, whole_decoder
from .text import MAX_BYTES, check_depth, to_json, too_large

T = TypeVar("T")

# A type may be undefined or malformed, and a zone may be unknown to this machine.
_READ_ERRORS = (msgspec.DecodeError, ValueError, TypeError, NameError, RecursionError, LookupError)


class _Plan(NamedTuple):
    """Which steps a type needs. Most jobs need none but one call to write and one to read."""

    read_whole: Callable[[str | bytes], Any] | None
    needs_notes: bool
    nests_freely: bool
    hides_attributes: bool
    has_pydantic: bool


_plans: dict[Any, _Plan] = {}


def _plan_for(kind: Any) -> _Plan:
    with suppress(KeyError, TypeError):
        return _plans[kind]
    try:
        within, decoder = list(kinds.kinds_within(kind)), whole_decoder(kind)
        plan = _Plan(
            read_whole=decoder.decode if decoder else None,
            needs_notes=kinds.may_need_notes(kind),
            nests_freely=kinds.may_nest_freely(kind),
            hides_attributes=any(kinds.has_own_init(kinds.class_of(inner)) for inner in within if inner is not kind),
            has_pydantic=any(map(kinds.is_pydantic, within)),
        )
    except _READ_ERRORS as error:
        raise _misfit(kind, error) from None
    with suppress(TypeError):  # The type cannot be hashed.
        _plans[kind] = plan
    return plan


def _misfit(kind: Any, error: Exception) -> PayloadError:
    name = getattr(kind, "__qualname__", kind)
    return PayloadError(printable(f"the fields do not fit the types of {name}: {error}"))


@overload
def decode(kind: type[T], text: str | bytes) -> T: ...
@overload
def decode(kind: Any, text: str | bytes) -> Any: ...
def decode(kind: Any, text: str | bytes) -> Any:
    """Read stored JSON as `kind`, or as plain JSON for `Any`. Raises `PayloadError`, naming what does not fit."""
    try:
        read_whole = _plans[kind][0]
    except (KeyError, TypeError):
        read_whole = _plan_for(kind).read_whole
    try:
        if not isinstance(text, str):
            text = text.decode()
        if read_whole and not text.startswith(PREFIX):
            return read_whole(text)
        return _read_with_notes(kind, *detach(text))
    except _READ_ERRORS as error:
        raise _misfit(kind, error) from None


def _read_with_notes(kind: Any, notes: Notes, data: str | bytes, given: Any = STORED) -> Any:
    return restore(read(kind, data, Place(notes, given)), notes)


def encode_job(job: Any) -> str:
    """Return a job's fields as JSON. Raises `PayloadError` unless a worker will read back just what was given."""
    kind = type(job)
    try:
        plan = _plans.get(kind) or _plan_for(kind)
        read_whole, needs_notes, nests_freely, hides_attributes, _ = plan
        if read_whole and not hides_attributes:
            data = to_json(job)
            if nests_freely:
                check_depth(data)
            try:
                if not (needs_notes and _has_zones(job)) and read_whole(data).__dict__ == job.__dict__:
                    return data.decode()
            except _READ_ERRORS:
                pass  # The full check finds the same fault, and describes it.
        return _encode_checked(job, kind, plan, is_result=False)
    except PayloadError as error:
        raise PayloadError(printable(f"cannot dispatch {kind.__qualname__}: {_faulty_field(job) or error}")) from None


def _has_zones(job: Any) -> bool:
    take_notes(job, notes := Notes())
    return bool(notes.zones)


def encode_value(value: Any, kind: Any = Any) -> str:
    """Return a result as JSON, for `decode(kind, …)` to read.

    Where `kind` declares no type, or the value does not fit it, the value is stored as plain JSON. Raises
    `PayloadError` if it cannot be stored, or would be read as `kind` but changed.
    """
    data = to_json(value)
    check_depth(data)
    if b"null" in data and (fault := find_nan(value, "result")):
        raise PayloadError(printable(fault))
    if kind is not Any and not (type(value) is kind and kind in SCALARS):
        with suppress(_DoesNotFit):
            return _encode_result(value, kind)
    text = data.decode()
    return attach(Notes(), text) if text.startswith(PREFIX) else text


class _DoesNotFit(PayloadError):
    """The JSON cannot be read as the declared type at all."""


def _encode_result(value: Any, kind: Any) -> str:
    try:
        plan = _plan_for(kind)
    except PayloadError as error:
        raise _DoesNotFit(str(error)) from None
    return _encode_checked(value, kind, plan, is_result=True)


def _encode_checked(value: Any, kind: Any, plan: _Plan, is_result: bool) -> str:
    try:
        return _round_trip(value, kind, plan, Notes(), is_result)
    except PayloadError:
        if plan.has_pydantic:
            # A model may be written under aliases that it does not read. Its fields' own names always serve.
            with suppress(PayloadError):
                return _round_trip(value, kind, plan, Notes(by_name=True), is_result)
        raise


def _round_trip(value: Any, kind: Any, plan: _Plan, notes: Notes, is_result: bool) -> str:
    data = to_json(value, notes.by_name)
    if plan.nests_freely and not is_result:
        check_depth(data)
    try:
        if plan.needs_notes:
            take_notes(value, notes)
        copy = _read_with_notes(kind, notes, data, given=value)
    except _READ_ERRORS as error:
        raise _DoesNotFit(str(_misfit(kind, error))) from None
    is_equal = copy == value if is_result else vars(copy) == vars(value)
    may_differ = not is_equal or plan.hides_attributes or (is_result and kinds.has_own_init(type(value)))
    if may_differ and (fault := difference(value, copy, ".result" if is_result else "", plain_is_enough=is_result)):
        raise PayloadError(printable(fault))
    text = attach(notes, data.decode())
    if len(text) > MAX_BYTES // 4 and (size := len(text.encode())) > MAX_BYTES:
        raise too_large(size)
    return text


def _faulty_field(job: Any) -> str | None:
    """Name the field that made writing or reading fail, where the library's own message would not."""
    for name, value in (parts_of(job) or {}).items():
        try:
            check_depth(to_json(value))
        except PayloadError as error:
            return f"field `{name}`: {error}"
        if fault := find_nan(value, name):
            return fault
    return None
