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
from .parts import SCALARS, labelled_parts, path_to, with_parts

PREFIX = '{"$queuety":'
_VALUE = '"$value":'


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
    notes, end = json.JSONDecoder().raw_decode(text, len(PREFIX))
    rest = text[end + 1 :]
    return msgspec.convert(notes, Notes), rest[len(_VALUE) : -1] if rest.startswith(_VALUE) else "{" + rest


@cache
def _fields_to_note(cls: type) -> tuple[str, ...]:
    is_generic = bool(getattr(cls, "__parameters__", ()))
    return tuple(name for name, kind in (field_kinds(cls) or {}).items() if is_generic or may_need_notes(kind))


def take_notes(value: Any, notes: Notes, path: str = "") -> None:
    """Add the zones and the unset fields within a value to `notes`."""
    cls: type = type(value)
    if isinstance(value, datetime | time):
        if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
            notes.zones[path] = value.tzinfo.key
    elif (names := field_names(cls)) is not None:
        for name in _fields_to_note(cls):
            take_notes(getattr(value, name, None), notes, f"{path}/{name}")
        if is_model(cls):
            if unset := [name for name in names if name not in value.model_fields_set]:
                notes.unset[path] = unset
            take_notes(value.model_extra, notes, path)
    elif cls not in SCALARS:
        for label, part in (labelled_parts(value) or {}).items():
            take_notes(part, notes, path_to(path, label))


def restore(value: Any, notes: Notes) -> Any:
    """Give a value that was just read its zones and unset fields. A note on a part that is gone is ignored."""
    paths = set()
    for path in (*notes.zones, *notes.unset):
        while path not in paths:
            paths.add(path)
            path = path.rpartition("/")[0]
    return _restore(value, notes, paths, "") if paths else value


def _restore(value: Any, notes: Notes, paths: set[str], path: str) -> Any:
    if isinstance(value, datetime | time):
        return _in_zone(value, ZoneInfo(notes.zones[path])) if path in notes.zones else value
    changes = {}
    for label, part in (labelled_parts(value) or {}).items():
        if (inner := path_to(path, label)) in paths and (restored := _restore(part, notes, paths, inner)) is not part:
            changes[label] = restored
    if changes:
        value = with_parts(value, changes)
        run_post_init(value)  # What it derived from a time, it derived without the zone.
    if is_model(type(value)):
        value.model_fields_set.difference_update(notes.unset.get(path, ()))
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
