"""Finds where a value would arrive changed."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from .kinds import field_names, has_own_init, is_model
from .parts import SCALARS, labelled_parts, parts_of

_PLAIN = SCALARS | {list, tuple, dict}
_NOT_FLOATS = SCALARS - {float}


def find_nan(value: Any, path: str) -> str | None:
    """Name the first float that is not finite. JSON would silently have null in its place."""
    if found := _first_nan({path: value}):
        return f"`{found[0]}` is {found[1]}, which JSON cannot hold; use None"
    return None


def _first_nan(parts: Mapping[Any, Any]) -> tuple[str, float] | None:
    """It meets every part of a large result, so it makes no call for a scalar, and builds only the path it returns."""
    for key, part in parts.items():
        if type(part) in _NOT_FLOATS:
            continue
        if isinstance(part, float):
            if not math.isfinite(part):
                return str(key), part
        elif (inner := parts_of(part)) and (found := _first_nan(inner)):
            return f"{key}.{found[0]}", found[1]
    return None


def difference(given: Any, read: Any, path: str = "", plain_is_enough: bool = False) -> str | None:
    """Say where `read` differs from `given`, as it would for bytes in a `str` field.

    With `plain_is_enough`, a part may turn into plain JSON, or from plain JSON into its declared type.
    """
    same_type = type(given) is type(read)
    parts, read_parts = labelled_parts(given), labelled_parts(read)
    if parts is not None and read_parts is not None and parts.keys() == read_parts.keys() and _alike(given, read):
        for label, part in parts.items():
            if fault := difference(part, read_parts[label], f"{path}.{label}", plain_is_enough):
                return fault
        return _lost_attribute(given, read, path)
    if given == read:
        return None
    if isinstance(given, datetime) and isinstance(read, datetime) and _same_instant(given, read):
        return None
    if plain_is_enough and not _PLAIN.isdisjoint((type(given), type(read))) and (not same_type or parts is not None):
        return None
    return find_nan(given, path[1:]) or (
        f"field `{path[1:]}` is the {type(given).__name__} {reprlib.repr(given)}, but would arrive "
        f"as the {type(read).__name__} {reprlib.repr(read)}; make the value and the declared type agree"
    )


def _alike(given: Any, read: Any) -> bool:
    """Whether two values are equal if their parts are."""
    if type(given) is not type(read):
        return False
    return not isinstance(given, Mapping) or all(key in read or isinstance(key, datetime) for key in given)


def _same_instant(given: datetime, read: datetime) -> bool:
    """In a clock change's repeated hour, Python never finds two zones' times equal."""
    return given.tzinfo is not None and read.tzinfo is not None and given.timestamp() == read.timestamp()


def _has_equality(cls: Any) -> bool:
    return cls.__eq__ is not object.__eq__


def _lost_attribute(given: Any, read: Any, path: str) -> str | None:
    """Name an attribute of a record that is not a field, and that its reader would miss."""
    cls: type = type(given)
    if field_names(cls) is None:
        return None
    if is_model(cls):
        private = read.__pydantic_private__ or {}
        # An object that equals only itself, such as a lock, is made afresh for each model.
        lost = [
            name
            for name, part in (given.__pydantic_private__ or {}).items()
            if name not in private or (part != private[name] and _has_equality(type(part)))
        ]
    else:
        # What a handler keeps on its job as it runs does not stop the job from being dispatched again.
        lost = [
            name
            for name in getattr(given, "__dict__", ())
            if name not in vars(read)
            and not name.startswith("__")
            and not isinstance(getattr(cls, name, None), cached_property)
            and (has_own_init(cls) or hasattr(cls, name))
        ]
    if not lost:
        return None
    return (
        f"the attribute `{f'{path}.{lost[0]}'[1:]}` is not a field, so it would not be stored; "
        f"declare it as a field of {cls.__qualname__}, with a type annotation"
    )
