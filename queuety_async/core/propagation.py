"""Carries chosen context variables from a dispatch to its job's runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import msgspec

from .checks import printable
from .errors import PayloadError
from .payload import decode, encode_value

Propagated = Iterable[ContextVar[Any]] | Mapping[ContextVar[Any], Any]

_UNSET = object()
_read_texts = msgspec.json.Decoder(dict[str, str]).decode


class Propagation:
    """Variables are matched by name. Raises `TypeError` or `ValueError` for a bad list."""

    def __init__(self, variables: Propagated) -> None:
        if isinstance(variables, str) or not isinstance(variables, Iterable):
            raise TypeError(f"propagate must be a list of ContextVars, not {variables!r}")
        self.variables: dict[str, tuple[ContextVar[Any], Any]] = {}
        for variable in variables:
            if not isinstance(variable, ContextVar):
                raise TypeError(f"propagate must be a list of ContextVars, and {variable!r} is not one")
            kind = variables[variable] if isinstance(variables, Mapping) else Any
            if self.variables.setdefault(variable.name, (variable, kind))[0] is not variable:
                raise ValueError(f"two variables in propagate are named {variable.name!r}: rename one")

    def capture(self) -> str | None:
        """The values that are set now, as text. Raises `PayloadError` for one that would not arrive equal."""
        texts = {
            name: _encode(name, value, kind)
            for name, (variable, kind) in self.variables.items()
            if (value := variable.get(_UNSET)) is not _UNSET
        }
        return msgspec.json.encode(texts).decode() if texts else None

    def restore(self, captured: str) -> None:
        """Set those of the captured variables that this process lists. Raises `PayloadError` if one no longer fits."""
        for name, text in _read_texts(captured).items():
            if name in self.variables:
                variable, kind = self.variables[name]
                variable.set(decode(kind, text))


def _encode(name: str, value: object, kind: Any) -> str:
    try:
        text = encode_value(value, kind)
        copy = decode(kind, text)
    except PayloadError as error:
        raise PayloadError(printable(f"cannot propagate the context variable {name}: {error}")) from None
    if copy != value or (kind is Any and type(copy) is not type(value)):
        own_type = type(value).__name__
        raise PayloadError(
            printable(
                f"the context variable {name} holds a {own_type}, which would arrive as a {type(copy).__name__} with "
                f"plain JSON values: declare its type, as in propagate={{{name}: {own_type}}}"
            )
        )
    return text
