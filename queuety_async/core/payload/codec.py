"""Stores a job or a result, having checked that it will be read back as it was given."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar, overload

import msgspec

from ..checks import printable
from ..errors import PayloadError
from . import kinds
from .compare import difference, find_nan
from .notes import PREFIX, Notes, attach, detach, noteworthy_fields, restore, take_notes
from .parts import SCALARS, parts_of
from .readers import STORED, Place, read, whole_decoder
from .text import MAX_BYTES, check_depth, to_json, too_large

T = TypeVar("T")

# A type may be undefined or malformed, and a zone may be unknown to this machine.
_READ_ERRORS = (msgspec.DecodeError, ValueError, TypeError, NameError, RecursionError, LookupError)


class _DoesNotFit(PayloadError):
    """The JSON cannot be read as the declared type at all."""


@dataclass(frozen=True, slots=True)
class _Plan:
    """Which steps a type needs. Most jobs need none but one call to write and one to read."""

    read_whole: Callable[[str | bytes], Any] | None
    needs_notes: bool
    nests_freely: bool
    hides_attributes: bool


_plans: dict[Any, _Plan] = {}
# The readers of those dataclasses that never have notes, so that a plain job is read with one look-up and one call.
_plain_readers: dict[Any, Callable[[str | bytes], Any]] = {}


def _plan_for(kind: Any) -> _Plan:
    try:
        return _plans[kind]
    except (KeyError, TypeError):
        pass
    try:
        decoder = whole_decoder(kind)
        plan = _Plan(
            read_whole=decoder.decode if decoder else None,
            needs_notes=kinds.may_need_notes(kind),
            nests_freely=kinds.may_nest_freely(kind),
            hides_attributes=any(kinds.has_own_init(kinds.class_of(inner)) for inner in kinds.kinds_within(kind)),
        )
    except _READ_ERRORS as error:
        raise _misfit(kind, error) from None
    with suppress(TypeError):  # The type cannot be hashed.
        _plans[kind] = plan
        if plan.read_whole and not plan.needs_notes and is_dataclass(kind):
            _plain_readers[kind] = plan.read_whole
    return plan


def _misfit(kind: Any, error: Exception) -> _DoesNotFit:
    name = getattr(kind, "__qualname__", kind)
    return _DoesNotFit(printable(f"the fields do not fit the types of {name}: {error}"))


@overload
def decode(kind: type[T], text: str | bytes) -> T: ...
@overload
def decode(kind: Any, text: str | bytes) -> Any: ...
def decode(kind: Any, text: str | bytes) -> Any:
    """Read stored JSON as `kind`, or as plain JSON for `Any`. Raises `PayloadError`, naming what does not fit."""
    try:
        read_plain = _plain_readers.get(kind)
    except TypeError:
        read_plain = None  # The type cannot be hashed.
    try:
        if read_plain:
            return read_plain(text)
        read_whole, text = _plan_for(kind).read_whole, text if isinstance(text, str) else text.decode()
        if read_whole and not text.startswith(PREFIX):
            return read_whole(text)
        return _read_with_notes(kind, *detach(text))
    except _READ_ERRORS as error:
        # The type's name is stored with a failed attempt, so it is the public one.
        raise PayloadError(str(error if isinstance(error, _DoesNotFit) else _misfit(kind, error))) from None


def decode_value(kind: Any, text: str | bytes) -> Any:
    """Read a result as `kind`, or as plain JSON if it does not fit."""
    try:
        return decode(kind, text)
    except PayloadError:
        return decode(Any, text)


def _read_with_notes(kind: Any, notes: Notes, data: str | bytes, given: Any = STORED) -> Any:
    return restore(read(kind, data, Place(notes, given)), notes)


def encode_job(job: Any) -> str:
    """Return a job's fields as JSON. Raises `PayloadError` unless a worker will read back just what was given."""
    kind = type(job)
    try:
        plan = _plans.get(kind) or _plan_for(kind)
        if plan.read_whole and not plan.hides_attributes and not (plan.needs_notes and noteworthy_fields(job)):
            data = to_json(job)
            if plan.nests_freely:
                check_depth(data)
            try:
                if plan.read_whole(data).__dict__ == job.__dict__:
                    return data.decode()
            except _READ_ERRORS:
                pass  # The full check finds the same fault, and describes it.
        return _encode_checked(job, kind, plan, is_result=False)
    except PayloadError as error:
        raise PayloadError(printable(f"cannot dispatch {kind.__qualname__}: {_faulty_field(job) or error}")) from None


def encode_value(value: Any, kind: Any = Any) -> str:
    """Return a result as JSON, for `decode_value` to read.

    Where `kind` declares no type, or the value does not fit it, the value is stored as plain JSON. Raises
    `PayloadError` if it cannot be stored, or would be read as `kind` but changed.
    """
    if value is None:
        return "null"
    data = to_json(value)
    check_depth(data)
    if b"null" in data and (fault := find_nan(value, "result")):
        raise PayloadError(printable(fault))
    if kind is not Any and not (type(value) is kind and kind in SCALARS):
        try:
            if not _is_read_back_plainly(value, data, plan := _plan_for(kind)):
                return _encode_checked(value, kind, plan, is_result=True)
        except _DoesNotFit:
            pass
    text = data.decode()
    return attach(Notes(), text) if text.startswith(PREFIX) else text


def _is_read_back_plainly(value: Any, data: bytes, plan: _Plan) -> bool:
    if not plan.read_whole or plan.needs_notes or plan.hides_attributes:
        return False
    try:
        return bool(plan.read_whole(data) == value)
    except _READ_ERRORS:
        return False


def _encode_checked(value: Any, kind: Any, plan: _Plan, is_result: bool) -> str:
    try:
        return _round_trip(value, kind, plan, Notes(), is_result)
    except PayloadError:
        if kinds.holds_pydantic(kind):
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
        raise _misfit(kind, error) from None
    is_equal = copy == value if is_result else vars(copy) == vars(value)
    may_differ = not is_equal or plan.hides_attributes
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
