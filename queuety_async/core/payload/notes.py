"""What plain JSON loses of a value, kept beside it.

Most values need no notes. Those that do get one more key, which comes first, and leaves the fields as they were:
`{"$queuety": {"zones": {"/at": "Europe/Paris"}}, "at": "2030-01-31T09:00:00+01:00"}`.
A result that is not an object goes under the key `$value`.
"""

from __future__ import annotations

import json
from datetime import datetime, time
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from .kinds import field_kinds, field_names, is_model, may_need_notes
from .parts import SCALARS, TIMES, labelled_parts, path_to, with_parts

PREFIX = '{"$queuety":'
_VALUE = '"$value":'
_read_leading_json = json.JSONDecoder().raw_decode


class Notes(msgspec.Struct, omit_defaults=True):
    """Each dict is keyed by the path to a part of the value."""

    zones: dict[str, str] = {}  # The name of a time's zone.
    unset: dict[str, list[str]] = {}  # The fields of a pydantic model that were left to their defaults.
    types: dict[str, str] = {}  # The member of a union that the part belongs to.
    by_name: bool = False  # Pydantic models were written without their aliases.


NO_NOTES = Notes()


def attach(notes: Notes, text: str) -> str:
    if notes == NO_NOTES and not text.startswith(PREFIX):
        return text
    is_ordinary_object = text.startswith('{"') and not text.startswith('{"$')
    rest = text[1:] if is_ordinary_object else f"{_VALUE}{text}}}"
    return f"{PREFIX}{msgspec.json.encode(notes).decode()},{rest}"


def detach(text: str) -> tuple[Notes, str]:
    """Undo `attach`. Raises `ValueError` if the notes are malformed."""
    if not text.startswith(PREFIX):
        return NO_NOTES, text
    notes, end = _read_leading_json(text, len(PREFIX))
    rest = text[end + 1 :]
    return msgspec.convert(notes, Notes), rest[len(_VALUE) : -1] if rest.startswith(_VALUE) else "{" + rest


@cache
def _fields_to_note(cls: type) -> tuple[str, ...] | None:
    """Those fields of a record whose types allow for notes, or `None` for any other class."""
    if field_names(cls) is None:
        return None
    is_generic = bool(getattr(cls, "__parameters__", ()))
    return tuple(name for name, kind in (field_kinds(cls) or {}).items() if is_generic or may_need_notes(kind))


def noteworthy_fields(record: Any) -> list[str]:
    """The fields of a record that may hold something to note."""
    cls: type = type(record)
    names = []
    for name in _fields_to_note(cls) or ():
        part = getattr(record, name, None)
        if part is not None and (type(part) is not datetime or isinstance(part.tzinfo, ZoneInfo)):
            names.append(name)
    return names


def take_notes(value: Any, notes: Notes, path: str = "") -> None:
    """Add the zones and the unset fields within a value to `notes`."""
    cls: type = type(value)
    if _fields_to_note(cls) is not None:
        for name in noteworthy_fields(value):
            take_notes(getattr(value, name), notes, f"{path}/{name}")
        if is_model(cls):
            given = value.model_fields_set
            if unset := [name for name in field_names(cls) or () if name not in given]:
                notes.unset[path] = unset
            if value.model_extra:
                take_notes(value.model_extra, notes, path)
    elif isinstance(value, TIMES):
        if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
            notes.zones[path] = value.tzinfo.key
    elif cls not in SCALARS:
        for label, part in (labelled_parts(value) or {}).items():
            take_notes(part, notes, path_to(path, label))


def restore(value: Any, notes: Notes) -> Any:
    """Give a value that was just read its zones and unset fields. A note on a part that is gone is ignored."""
    if not notes.zones and not notes.unset:
        return value
    containers = set()
    for path in (*notes.zones, *notes.unset):
        while path and (path := path.rpartition("/")[0]) not in containers:
            containers.add(path)
    return _restore(value, notes, containers, "")


def _restore(value: Any, notes: Notes, containers: set[str], path: str) -> Any:
    """`containers` are the paths that have a note somewhere below them."""
    if path in notes.zones and isinstance(value, TIMES):
        return _in_zone(value, ZoneInfo(notes.zones[path]))
    if path in containers:
        changes = {}
        for label, part in (labelled_parts(value) or {}).items():
            if (restored := _restore(part, notes, containers, path_to(path, label))) is not part:
                changes[label] = restored
        if changes:
            value = with_parts(value, changes)
            run_post_init(value)  # What it derived from a time, it derived without the zone.
    if path in notes.unset and is_model(type(value)):
        value.model_fields_set.difference_update(notes.unset[path])
    return value


def run_post_init(record: Any) -> None:
    if hook := getattr(record, "__post_init__", None) or getattr(record, "__attrs_post_init__", None):
        hook()


def _in_zone(value: datetime | time, zone: ZoneInfo) -> datetime | time:
    if isinstance(value, time):
        return value.replace(tzinfo=zone)
    for fold in 0, 1:
        if (local := value.replace(tzinfo=zone, fold=fold)).utcoffset() == value.utcoffset():
            return local
    return value.astimezone(zone)  # The zone's rules have changed since it was stored, so the instant is kept.
