"""Turns what an operator types into the patterns of sql/filters.sql."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import TypedDict

from ..core.checks import printable

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_QUOTED = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})*"')


class TextPattern(TypedDict):
    """Text matches if, with its ASCII letters in lower case, it is LIKE `glob` and has `regex`, if there is one."""

    glob: str
    regex: str | None


class FieldPattern(TypedDict):
    """A payload matches if its text is LIKE all the `globs`, and the JSON path `predicate` is true of it."""

    globs: list[str]
    predicate: str


def text_pattern(part: str) -> TextPattern:
    """Finds `part` in any case, as it is or as JSON would escape it."""
    spellings = [_spellings(character) for character in part]
    glob = "".join(_literal(each[0]) if len(each) == 1 else "%" for each in spellings)
    regex = "".join(f"(?:{'|'.join(map(re.escape, each))})" for each in spellings)
    is_exact = all(len(each) == 1 for each in spellings)
    return TextPattern(glob=re.sub(r"(\\.)|(%)+", r"\1\2", f"%{glob}%"), regex=None if is_exact else regex)


def field_pattern(conditions: Sequence[str]) -> FieldPattern:
    """Finds payloads that meet every `FIELD=VALUE`. Raises `ValueError`.

    The field may be at any depth, and may be a dotted path. Lists are looked through, on the way and at the end.
    """
    globs, predicates = [], []
    for condition in conditions:
        if not is_condition(condition):
            raise ValueError(f"where takes FIELD=VALUE, such as order_id=4711, not '{printable(condition, 100)}'")
        field, value = (part.strip() for part in condition.split("=", 1))
        literals, written = _readings(value)
        test = " || ".join(f"@ == {literal}" for literal in literals)
        # A key may itself have dots in it.
        paths = dict.fromkeys([".".join(map(_path_string, field.split("."))), _path_string(field)])
        predicates.append(" || ".join(f"exists($.**.{path} ? ({test}))" for path in paths))
        globs += [f"%{_literal(text)}%" for text in (written, _escaped(field.rpartition(".")[2]) + '"')]
    return FieldPattern(globs=globs, predicate=" && ".join(f"({each})" for each in predicates))


def is_condition(text: str) -> bool:
    field, equals, _ = text.partition("=")
    return bool(equals and field.strip())


def _readings(value: str) -> tuple[list[str], str]:
    """The JSON values that `value` may stand for, and a piece of text that a payload with any of them has."""
    if _QUOTED.fullmatch(value):
        text = json.loads(value)
        return [_path_string(text)], f'"{_escaped(text)}"'
    if value in ("true", "false", "null"):
        return [value, _path_string(value)], value
    if not _NUMBER.fullmatch(value):
        return [_path_string(value)], f'"{_escaped(value)}"'
    # 12.50 may be stored as 12.5, and a very large or small float with an exponent.
    digits = value.rstrip("0").rstrip(".") if "." in value else value
    is_plain = "e" not in value.lower() and not 0 < abs(Decimal(value)) < Decimal("0.0001")
    return [value, _path_string(value)], digits.lstrip("-") if is_plain else ""


def _spellings(character: str) -> list[str]:
    cases = {character, character.lower(), character.upper(), _escaped(character)} - {"\0"}
    return sorted({case.lower() if case.isascii() else case for case in cases})


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _path_string(text: str) -> str:
    return json.dumps(text.replace("\0", "\1"), ensure_ascii=False)


def _literal(text: str) -> str:
    return re.sub(r"[\\%_]", r"\\\g<0>", text)
