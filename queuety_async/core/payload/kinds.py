"""What a declared type is made of. A "record" is a dataclass, an attrs class, a msgspec struct or a pydantic model."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, time
from enum import Enum
from functools import wraps
from pathlib import PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Final, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

T = TypeVar("T")

# From Python 3.14 an annotation is evaluated when it is asked for, and may name a type that is not defined yet.
_LAZILY: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _LAZILY["annotation_format"] = Format.FORWARDREF


def per_kind(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a type. The few types that cannot be hashed are worked out each time."""
    known: dict[Any, T] = {}

    @wraps(function)
    def cached(kind: Any) -> T:
        try:
            return known[kind]
        except KeyError:
            pass
        except TypeError:
            return function(kind)
        return known.setdefault(kind, function(kind))

    return cached


def return_type(function: Callable[..., Any]) -> Any:
    """The type that a function declares for its result, or `Any` if it declares none that this process can resolve."""
    with suppress(Exception):  # An annotation is any expression, and may name what only a type checker imports.
        declared = inspect.signature(function, **_LAZILY).return_annotation
        if declared is not inspect.Signature.empty:
            # Only the result's annotation is resolved, so those of the parameters may be undefined.
            names = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
            return get_type_hints(SimpleNamespace(__annotations__={"return": declared}), names)["return"]
    return Any


def class_of(kind: Any) -> Any:
    """`list` for `list[int]`, and a plain class for itself."""
    return kind if type(kind) is type else get_origin(kind) or kind


def is_subclass(kind: Any, base: Any) -> bool:
    return isinstance(cls := class_of(kind), type) and issubclass(cls, base)


@per_kind
def is_model(cls: Any) -> bool:
    return hasattr(cls, "model_validate_json")


def is_pydantic(kind: Any) -> bool:
    """Whether pydantic reads this type: a model, or one such as `AwareDatetime`, `HttpUrl` or `JsonValue`."""
    if _is_alias(kind):
        return str(kind.__module__).startswith("pydantic.")
    if is_model(kind := class_of(kind)):
        return True
    if not isinstance(kind, type) or issubclass(kind, Enum | PurePath) or field_names(kind) is not None:
        return False
    return hasattr(kind, "__get_pydantic_core_schema__")


def _is_alias(kind: Any) -> bool:
    return type(class_of(kind)).__name__ == "TypeAliasType"


def bare(kind: Any) -> Any:
    """The type without the wrappers that do not change its values: `Annotated`, `Final`, `NewType` and aliases."""
    origin = get_origin(kind)
    if origin in (Annotated, Final) or getattr(origin, "_name", None) in ("Required", "NotRequired", "ReadOnly"):
        return bare(get_args(kind)[0])
    if isinstance(kind, TypeVar):
        return bare(kind.__bound__ or Any)
    if _is_alias(kind) and not is_pydantic(kind):
        return bare(_with_arguments(class_of(kind).__value__, kind))
    if hasattr(kind, "__supertype__"):
        return bare(kind.__supertype__)
    return NoneType if kind is None else kind


def _with_arguments(inner: Any, generic: Any) -> Any:
    """Replace the type variables in `inner` by the arguments that `generic` was given."""
    given = dict(zip(getattr(class_of(generic), "__parameters__", ()), get_args(generic), strict=False))
    if isinstance(inner, TypeVar):
        return given.get(inner, inner)
    if given and get_origin(inner) and (variables := getattr(inner, "__parameters__", ())):
        return inner[tuple(given.get(variable, variable) for variable in variables)]
    return inner


def members_of(kind: Any) -> list[Any]:
    """The members of a union, or the type alone."""
    kind = bare(kind)
    if get_origin(kind) in (Union, UnionType):
        return [member for argument in get_args(kind) for member in members_of(argument)]
    return [kind]


@per_kind
def field_names(cls: Any) -> tuple[str, ...] | None:
    """The fields of a record class, or `None` for any other class."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if is_model(cls):
        return tuple(cls.model_fields)
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    return getattr(cls, "__struct_fields__", None)


@per_kind
def field_kinds(kind: Any) -> dict[str, Any] | None:
    """The type of each field of a record, a named tuple or a `TypedDict`. Raises `NameError` if one is undefined."""
    cls = class_of(kind)
    if is_model(cls):
        cls.model_rebuild(raise_errors=False)  # This resolves forward references, if the model is not yet in use.
        return {name: field.annotation for name, field in cls.model_fields.items()}
    if not isinstance(cls, type):
        return None
    names = field_names(cls)
    if names is None and issubclass(cls, tuple):
        names = getattr(cls, "_fields", None)
    if names is None and not hasattr(cls, "__required_keys__"):
        return None
    hints = get_type_hints(cls, include_extras=True)
    for base in getattr(cls, "__orig_bases__", ()):
        hints = {name: _with_arguments(hint, base) for name, hint in hints.items()}
    return {name: _with_arguments(hints.get(name, Any), kind) for name in (hints if names is None else names)}


def item_kind(kind: Any, key: Any) -> Any:
    """The declared type of the part at `key` in a value of a bare type, or `Any` if it declares none."""
    if (fields := field_kinds(kind)) is not None:
        return dict(enumerate(fields.values())).get(key, Any) if isinstance(key, int) else fields.get(key, Any)
    arguments = get_args(kind)
    if class_of(kind) is tuple and ... not in arguments:
        return dict(enumerate(arguments)).get(key, Any)
    return arguments[-1 if is_subclass(kind, Mapping) else 0] if arguments else Any


def _inner_kinds(kind: Any) -> list[Any]:
    if (fields := field_kinds(kind)) is not None:
        return list(fields.values())
    if get_origin(kind) is Literal:
        return []
    if kind in (list, tuple, set, frozenset, dict) or getattr(class_of(kind), "__module__", "") == "collections.abc":
        return list(get_args(kind) or [Any])
    return [argument for argument in get_args(kind) if argument is not ...]


def kinds_within(kind: Any) -> Iterator[Any]:
    """A type and all that it is made of, once each."""
    seen, waiting = [], [kind]
    while waiting:
        if (kind := bare(waiting.pop())) not in seen:
            seen.append(kind)
            yield kind
            waiting += _inner_kinds(kind)


@per_kind
def may_need_notes(kind: Any) -> bool:
    """Whether a value of this type can hold what plain JSON loses: a time zone, or which fields of a model are set."""
    return holds_pydantic(kind) or any(is_subclass(inner, datetime | time) for inner in kinds_within(kind))


@per_kind
def holds_pydantic(kind: Any) -> bool:
    return any(map(is_pydantic, kinds_within(kind)))


def may_nest_freely(kind: Any, outer: tuple[Any, ...] = ()) -> bool:
    """Whether a value of this type can be of any depth."""
    kind = bare(kind)
    if kind in (Any, object, msgspec.Raw, *outer) or is_pydantic(kind):
        return True
    inner_kinds = _inner_kinds(kind)
    if not inner_kinds and is_subclass(kind, list | tuple | set | frozenset | dict):
        return True
    return any(may_nest_freely(inner, (*outer, kind)) for inner in inner_kinds)


def has_own_init(cls: Any) -> bool:
    """Whether a dataclass or an attrs class has an `__init__` that was written by hand. Reading does not call it."""
    if not isinstance(cls, type) or field_names(cls) is None or is_model(cls) or hasattr(cls, "__pydantic_fields__"):
        return False
    code = getattr(cls.__init__, "__code__", None)  # type: ignore[misc]
    if code is None or code.co_filename.startswith("<attrs"):
        return False
    return code.co_filename != "<string>" or not code.co_qualname.startswith("__create_fn__")


def annotated_names(cls: type) -> set[str]:
    """The names that a class's own body annotates. The annotations may name types that are not defined yet."""
    if sys.version_info >= (3, 14):
        return set(get_annotations(cls, format=Format.FORWARDREF))
    else:
        return set(vars(cls).get("__annotations__", ()))
