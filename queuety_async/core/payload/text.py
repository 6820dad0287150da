"""Writes a value as plain JSON, within the limits on size and depth."""

from __future__ import annotations

from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec

from ..checks import printable
from ..errors import PayloadError
from .kinds import per_kind

MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 100

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")


@per_kind
def pydantic_adapter(kind: Any) -> Any:
    """Pydantic's reader and writer for one of its own types. Whoever has such a type has pydantic installed."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _write_other(value: Any, by_alias: bool = True) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump_json"):
        return msgspec.Raw(value.model_dump_json(by_alias=by_alias, round_trip=True))
    if hasattr(value, "__get_pydantic_core_schema__"):
        return pydantic_adapter(type(value)).dump_python(value, mode="json")
    raise TypeError(f"a {type(value).__qualname__} cannot be stored as JSON; pass an id or plain data")


write = msgspec.json.Encoder(enc_hook=_write_other).encode
write_sorted = msgspec.json.Encoder(enc_hook=_write_other, order="deterministic").encode
_write_by_name = msgspec.json.Encoder(enc_hook=partial(_write_other, by_alias=False)).encode


def to_json(value: Any, by_name: bool = False) -> bytes:
    """Raises `PayloadError`. With `by_name`, pydantic models are written without their aliases."""
    try:
        data = _write_by_name(value) if by_name else write(value)
    except RecursionError:
        raise PayloadError(f"it contains itself, or is nested over {MAX_DEPTH} deep") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise PayloadError(printable(str(error))) from None
    if len(data) > MAX_BYTES:
        raise too_large(len(data))
    return data


def too_large(size: int) -> PayloadError:
    return PayloadError(
        f"it is {size:,} bytes as JSON, over the limit of {MAX_BYTES:,}; store the data elsewhere and pass its id"
    )


def check_depth(data: bytes) -> None:
    """Raises `PayloadError` if the JSON is nested too deep."""
    if len(data) <= 2 * MAX_DEPTH or data.startswith(b'"') or (data.find(b"[", 1) < 0 and data.find(b"{", 1) < 0):
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = data.translate(_BRACES_TO_BRACKETS, _ALL_BUT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # Each pass removes the innermost level.
        if not brackets:
            return
    raise PayloadError(f"it is nested over {MAX_DEPTH} deep")
