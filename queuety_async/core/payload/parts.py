"""Takes a value apart. Everything that walks a payload does so through `parts_of`."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Mapping
from datetime import datetime, time
from typing import Any

import msgspec

from .kinds import field_names, is_model
from .text import write_sorted

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
TIMES = (datetime, time)
_COLLECTIONS = (list, tuple, set, frozenset, deque)


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """A container's items or a record's fields, or `None` for a single value. Sets are numbered as they iterate."""
    cls: type = type(value)
    if cls in SCALARS:
        return None
    if cls is dict:
        return value  # type: ignore[no-any-return]
    if cls is not list and (names := field_names(cls)) is not None:
        fields = {name: getattr(value, name, None) for name in names}
        return fields | dict(sorted(value.model_extra.items())) if is_model(cls) and value.model_extra else fields
    if isinstance(value, _COLLECTIONS):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def label_of(key: Any) -> str:
    """Name a key or a set's member, in the same way before and after it is stored."""
    if type(key) in (str, int):
        return str(key)
    try:
        text = write_sorted(key).decode().strip('"')
    except (TypeError, ValueError):
        text = str(key)
    return text if field_names(type(key)) is None else type(key).__name__ + text


def path_to(path: str, label: str) -> str:
    """Extend a path, which is written as a JSON pointer is: `/lines/0/price`."""
    if not label.isalnum():
        label = label.replace("~", "~0").replace("/", "~1")
    return f"{path}/{label}"


def labelled_parts(value: Any) -> dict[str, Any] | None:
    """The parts under names that hold in any process. A key that is a time is a part too, as it has a zone."""
    if isinstance(value, set | frozenset):
        return {label_of(member): member for member in value}
    if (parts := parts_of(value)) is None:
        return None
    if parts is not value:
        return {str(key): part for key, part in parts.items()}
    labelled = {label_of(key): part for key, part in parts.items()}
    return labelled | {_key_label(key): key for key in parts if isinstance(key, TIMES)}


def _key_label(key: Any) -> str:
    return f"{label_of(key)} (key)"


def with_parts(value: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of the value, in which some of its `labelled_parts` are replaced."""
    if field_names(type(value)) is not None:
        value = copy.copy(value)
        for name, part in changes.items():
            set_field(value, name, part)
        return value
    if isinstance(value, dict):
        items = [(changes.get(_key_label(k), k), changes.get(label_of(k), part)) for k, part in value.items()]
        value = copy.copy(value)
        value.clear()
        value.update(dict(items))
        return value
    members = [changes.get(label, part) for label, part in (labelled_parts(value) or {}).items()]
    return getattr(value, "_make", type(value))(members)


def set_field(record: Any, name: str, part: Any) -> None:
    """Set a field, even of a frozen record."""
    if isinstance(record, msgspec.Struct):
        msgspec.structs.force_setattr(record, name, part)
    elif is_model(type(record)) and name in (record.model_extra or ()):
        record.model_extra[name] = part
    else:
        object.__setattr__(record, name, part)


def unknown_key(given: Any, read: Any, path: str = "") -> str | None:
    """Describe the first key of the plain JSON `given` that was ignored when it was decoded as `read`."""
    if getattr(read, "__pydantic_root_model__", False):
        return unknown_key(given, read.root, path)
    if type(given) in SCALARS or _is_unchanged(given, read) or (parts := parts_of(read)) is None:
        return None
    if isinstance(given, list):
        if isinstance(read, msgspec.Struct) and read.__struct_config__.tag_field:
            given = given[1:]
        parts = dict(enumerate(parts.values()))
        given = dict(zip(parts, given, strict=False))
    else:
        parts = _parts_by_json_key(given, read, parts)
    for key, part in given.items():
        if key not in parts:
            return no_such_field(f"{path}{key}", parts)
        if type(part) not in SCALARS and (fault := unknown_key(part, parts[key], f"{path}{key}.")):
            return fault
    return None


def _is_unchanged(given: Any, read: Any) -> bool:
    return type(given) is type(read) and bool(given == read)


def no_such_field(path: str, known: Any) -> str:
    return f"there is no field `{path}`; the fields are: {', '.join(known) or 'none'}"


def _parts_by_json_key(given: dict[str, Any], read: Any, parts: Mapping[Any, Any]) -> Mapping[str, Any]:
    if isinstance(read, Mapping):
        # Keys that were converted, as to numbers, keep their order. A TypedDict drops those it does not know.
        keys = given if len(given) == len(read) and given.keys() != read.keys() else map(str, read)
        return dict(zip(keys, read.values(), strict=True))
    if isinstance(read, msgspec.Struct):
        tag = read.__struct_config__.tag_field
        return dict(zip(read.__struct_encode_fields__, parts.values(), strict=True)) | ({tag: None} if tag else {})
    if not is_model(type(read)):
        return parts
    known = dict(read.model_extra or {})
    for name, field in type(read).model_fields.items():
        if read.model_config.get("populate_by_name") or read.model_config.get("validate_by_name"):
            known[name] = parts[name]
        alias = field.validation_alias or name
        for choice in getattr(alias, "choices", [alias]):
            # An alias that is a path leads into an object that the model does not keep.
            key, *deeper = getattr(choice, "path", [choice])
            known[key] = None if deeper else parts[name]
    return known
