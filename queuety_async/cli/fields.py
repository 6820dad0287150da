"""Reads a job's fields from JSON that a person wrote.

A worker ignores a field that its class does not have, so that a class may lose one. Here that is a typo.
"""

from __future__ import annotations

import json
from typing import Any

from ..core.job import Job
from ..core.payload import decode, encode_job, unknown_key
from ..core.payload.kinds import field_names
from ..core.payload.parts import no_such_field

_EXPECTED = """expected one whole JSON object, such as {"user_id": 7} (jq -c '.[]' turns an array into lines)"""


def read_job(kind: type[Job], data: bytes) -> Job:
    """Raises `ValueError` for whatever could not be stored, or would not reach the handler."""
    try:
        text = data.decode().removeprefix("\N{BYTE ORDER MARK}")
        given = _parse(text)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at column {error.colno}; {_EXPECTED}") from None
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    if not isinstance(given, dict):
        raise ValueError(_EXPECTED)
    # A misspelt field is named first, as decoding would only report the right one missing.
    names = field_names(kind) or ()
    if unknown := [key for key in given if key not in names]:
        raise ValueError(no_such_field(unknown[0], names))
    job = decode(kind, text)
    encode_job(job)
    if fault := unknown_key(given, job):
        raise ValueError(fault)
    return job


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"`{next(key for key in keys if keys.count(key) > 1)}` is given twice")
    return fields


_parse = json.JSONDecoder(object_pairs_hook=_without_repeats).decode
