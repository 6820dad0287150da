"""Reads a job's fields from JSON that a person wrote.

A worker ignores a field that its class does not have, so that a class may lose one. Here that is a typo.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from ..core.job import Job
from ..core.payload import decode, encode_job

_EXPECTED = """expected one whole JSON object, such as {"user_id": 7} (jq -c '.[]' turns an array into lines)"""


def read_job(kind: type[Job], data: bytes) -> Job:
    """Raises `ValueError` for whatever could not be stored, or would not reach the handler."""
    try:
        text = data.decode("utf-8-sig")
        given = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at column {error.colno}; {_EXPECTED}") from None
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    if not isinstance(given, dict):
        raise ValueError(_EXPECTED)
    _check_keys(given, [field.name for field in dataclasses.fields(kind)], "")  # type: ignore[arg-type]
    job = decode(kind, text)
    encode_job(job)
    _check_parts(given, job, "")
    return job


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"`{next(key for key in keys if keys.count(key) > 1)}` is given twice")
    return fields


def _check_keys(given: dict[str, Any], known: Any, path: str) -> None:
    for key in given:
        if key not in known:
            raise ValueError(f"there is no field `{path}{key}`; the fields are: {', '.join(known) or 'none'}")


def _check_parts(given: Any, read: Any, path: str) -> None:
    if isinstance(given, list) and isinstance(read, list | tuple | set | frozenset):
        for index, (item, read_item) in enumerate(zip(given, read, strict=False)):
            _check_parts(item, read_item, f"{path}{index}.")
    elif isinstance(given, dict) and (parts := _parts_by_key(given, read)) is not None:
        _check_keys(given, parts, path)
        for key, part in given.items():
            _check_parts(part, parts[key], f"{path}{key}.")


def _parts_by_key(given: dict[str, Any], read: Any) -> dict[str, Any] | None:
    """The parts of a decoded value, under the keys that JSON may give them."""
    if isinstance(read, Mapping):
        # Keys that were converted, as to numbers, keep their order. A TypedDict drops those it does not know.
        keys = given if len(given) == len(read) and given.keys() != read.keys() else map(str, read)
        return dict(zip(keys, read.values(), strict=True))
    if dataclasses.is_dataclass(read):
        return {field.name: getattr(read, field.name, None) for field in dataclasses.fields(read)}
    if isinstance(read, msgspec.Struct):
        tag = read.__struct_config__.tag_field
        parts = {field.encode_name: getattr(read, field.name) for field in msgspec.structs.fields(read)}
        return parts | ({tag: None} if tag else {})
    if hasattr(read, "model_fields_set") and not type(read).__pydantic_root_model__:
        fields = type(read).model_fields.items()
        by_name = read.model_config.get("populate_by_name") or read.model_config.get("validate_by_name")
        parts = {name: getattr(read, name) for name, _ in fields if by_name}
        return parts | {f.alias or name: getattr(read, name) for name, f in fields} | (read.model_extra or {})
    return None
