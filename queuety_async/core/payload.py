"""Jobs' fields and results, to and from JSON."""

from __future__ import annotations

import dataclasses
import re
import reprlib
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from itertools import accumulate
from pathlib import PurePath
from typing import Any, TypeVar, get_origin

import msgspec

from .checks import printable
from .errors import PayloadError

T = TypeVar("T")

MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 100

_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ESCAPE = re.compile(rb"\\.")


def _encode_other(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump_json"):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True))
    raise TypeError(f"a {type(value).__qualname__} cannot be stored as JSON; pass an id or plain data")


def _decode_other(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(_encode(value))
    kind = get_origin(kind) or kind
    if issubclass(kind, PurePath):
        return kind(value)
    if isinstance(value, kind):
        return value
    raise TypeError(f"a {kind.__qualname__} cannot be read from JSON")


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_decode_other)


def decode(kind: type[T], text: str | bytes) -> T:
    """Read JSON as `kind`. Raises `PayloadError`, naming the field that does not fit."""
    try:
        value: T = _decoder(kind).decode(text)  # type: ignore[arg-type]
    except (msgspec.DecodeError, TypeError, NameError, RecursionError) as error:
        name = getattr(kind, "__qualname__", kind)
        raise PayloadError(printable(f"the fields do not fit the types of {name}: {error}")) from None
    return value


def encode_job(job: Any) -> str:
    """Return a job's fields as JSON, having checked that a worker will read back just what was given."""
    kind = type(job)
    try:
        data = _to_json(job)
        copy = decode(kind, data)
    except PayloadError as error:
        fault = _fault(job) or error
    else:
        if copy.__dict__ == job.__dict__ or not (fault := _difference(job, copy, "") or ""):
            return data.decode()
    raise PayloadError(printable(f"cannot dispatch {kind.__qualname__}: {fault}"))


def fingerprint(job: Any) -> bytes:
    """The same bytes for equal payloads, whatever the order of their sets and dicts, in any process."""
    return repr(_canonical(job)).encode()


def _canonical(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(repr(_canonical(member)) for member in value)
    if (parts := _parts(value)) is not None:
        return sorted((_encode(key), _canonical(part)) for key, part in parts.items())
    if isinstance(value, datetime) and value.utcoffset() is not None:
        value = value.astimezone(UTC)
    return _encode(int(value) if isinstance(value, float) and value.is_integer() else value)


def encode_value(value: Any) -> str:
    """Return a result as JSON. Raises `PayloadError` if it cannot be stored."""
    data = _to_json(value)
    if b"null" in data and (fault := _find_nan(value, "result")):
        raise PayloadError(printable(fault))
    return data.decode()


def _to_json(value: Any) -> bytes:
    try:
        data = _encode(value)
    except RecursionError:
        raise PayloadError(f"it contains itself, or is nested over {MAX_DEPTH} deep") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise PayloadError(printable(str(error))) from None
    if len(data) > 2 * MAX_DEPTH:
        if len(data) > MAX_BYTES:
            raise PayloadError(
                f"it is {len(data):,} bytes as JSON, over the limit of {MAX_BYTES:,}; "
                "store the data elsewhere and pass its id"
            )
        if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _depth(data) > MAX_DEPTH:
            raise PayloadError(f"it is nested over {MAX_DEPTH} deep")
    return data


def _depth(data: bytes) -> int:
    outside_strings = b"".join(_ESCAPE.sub(b"", data).split(b'"')[::2])
    brackets = outside_strings.translate(None, _ALL_BUT_BRACKETS)
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if hasattr(value, "model_dump_json") else None


def _fault(job: Any) -> str | None:
    """Name the field that made encoding or decoding fail, where the library's own message would not."""
    for name, value in (_parts(job) or {}).items():
        try:
            _to_json(value)
        except PayloadError as error:
            return f"field `{name}`: {error}"
        if fault := _find_nan(value, name):
            return fault
    return None


def _find_nan(value: Any, path: str) -> str | None:
    if isinstance(value, float) and value - value != 0:
        return f"`{path}` is {value}, which JSON cannot hold; use None"
    parts = dict(enumerate(value)) if isinstance(value, set | frozenset) else _parts(value) or {}
    return next(filter(None, (_find_nan(part, f"{path}.{key}") for key, part in parts.items())), None)


def _difference(given: Any, read: Any, path: str) -> str | None:
    """Say where a value would reach the handler changed, as bytes would in a `str` field."""
    if path and given == read:
        return None
    if isinstance(given, datetime) and isinstance(read, datetime) and given.timestamp() == read.timestamp():
        return None  # In a clock change's repeated hour, Python never finds two zones' times equal.
    parts, read_parts = _parts(given), _parts(read)
    if parts is not None and read_parts is not None and type(given) is type(read) and parts.keys() == read_parts.keys():
        differences = (_difference(parts[key], read_parts[key], f"{path}.{key}") for key in parts)
        return next(filter(None, differences), None)
    return _find_nan(given, path[1:]) or (
        f"field `{path[1:]}` is the {type(given).__name__} {reprlib.repr(given)}, but would reach the handler "
        f"as the {type(read).__name__} {reprlib.repr(read)}; make the value and the field's type agree"
    )
