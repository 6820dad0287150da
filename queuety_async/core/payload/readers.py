"""Reads JSON as a declared type.

msgspec reads every type that it can in one call, and pydantic reads its own. What is left is a union that JSON alone
cannot tell apart, an enum that msgspec refuses, or a container of any of these, which is read part by part.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from functools import cached_property
from pathlib import PurePath
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Raw

from . import kinds
from .compare import difference
from .notes import Notes, run_post_init
from .parts import label_of, parts_of, path_to, set_field, unknown_key
from .text import pydantic_adapter, write

STORED: Any = object()


class Misfit(ValueError):
    """A part of the JSON does not fit its type. The message says where."""


@dataclasses.dataclass
class Place:
    """Where in a value the reader is.

    While a value is being checked, `given` is the part that should be read here, and each union notes which of its
    members yields it. For a value that was stored, `given` is `STORED`, and the unions follow those notes.
    """

    notes: Notes
    given: Any = STORED
    path: str = ""

    @cached_property
    def _given_parts(self) -> Mapping[Any, Any]:
        return parts_of(self.given) or {}

    def enter(self, key: Any) -> Place:
        return Place(self.notes, self._given_parts.get(key, STORED), path_to(self.path, label_of(key)))

    def misfit(self, cause: object) -> Misfit:
        message, _, inner = str(cause).partition(" - at `$")
        return Misfit(f"{message} - at `${self.path.replace('/', '.')}{inner or '`'}")


def _read_other(kind: Any, value: Any) -> Any:
    if kinds.is_model(kind):
        return _read_pydantic(kind, write(value))
    kind = kinds.class_of(kind)
    if issubclass(kind, PurePath):
        return kind(value)
    if isinstance(value, kind):
        return value
    raise TypeError(f"a {kind.__qualname__} cannot be read from JSON")


@kinds.per_kind
def msgspec_decoder(kind: Any) -> msgspec.json.Decoder[Any] | None:
    """msgspec's decoder for a type, or `None` if it refuses the type."""
    try:
        return msgspec.json.Decoder(kind, dec_hook=_read_other)
    except TypeError:
        return None


@kinds.per_kind
def whole_decoder(kind: Any) -> msgspec.json.Decoder[Any] | None:
    """The decoder that reads a type in one call, if there is one."""
    if any(kinds.is_pydantic(inner) and not kinds.is_model(inner) for inner in kinds.kinds_within(kind)):
        return None
    return msgspec_decoder(kind)


def read(kind: Any, data: Raw | bytes | str, place: Place) -> Any:
    """Raises `Misfit`."""
    try:
        if (decoder := whole_decoder(kind)) and not (place.notes.by_name and kinds.holds_pydantic(kind)):
            return decoder.decode(data)
        return _read_by_parts(kind, data.encode() if isinstance(data, str) else bytes(data), place)
    except Misfit:
        raise
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise place.misfit(error) from None


def _read_by_parts(kind: Any, data: bytes, place: Place) -> Any:
    if union := _union_of(kind):
        return _read_union(union, data, place)
    cls = kinds.class_of(kind := kinds.bare(kind))
    if kinds.is_pydantic(kind):
        return _read_pydantic(kind, data, place.notes.by_name)
    if cls is Literal or kinds.is_subclass(kind, Enum):
        return _read_constant(get_args(kind) or list(kind), data)
    if kinds.is_subclass(kind, msgspec.Struct):
        return _read_struct(kind, data, place)
    if isinstance(cls, type) and kinds.field_names(cls) is not None:
        return _read_record(kind, data, place)
    if kinds.is_subclass(kind, Mapping):
        return _read_mapping(kind, data, place)
    if kinds.is_subclass(kind, Sequence | Set) and not kinds.is_subclass(kind, str | bytes):
        return _read_collection(kind, data, place)
    return msgspec.json.decode(data, type=kind, dec_hook=_read_other)


def _read_pydantic(kind: Any, data: bytes, by_name: bool = False) -> Any:
    validate = kind.model_validate_json if kinds.is_model(kind) else pydantic_adapter(kind).validate_json
    try:
        return validate(data, by_alias=False, by_name=True) if by_name else validate(data)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        # Pydantic's own text quotes the input, which may hold a secret.
        faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()[:3]]
        raise ValueError("; ".join(f"`{field}`: {text}" if field else text for field, text in faults)) from None


def _read_constant(constants: Sequence[Any], data: bytes) -> Any:
    value = msgspec.json.decode(data)
    for constant in constants:
        plain = msgspec.json.decode(write(constant))
        if plain == value and isinstance(plain, bool) == isinstance(value, bool):
            return constant
    raise ValueError(f"Invalid enum value {value!r}")


def _name_of(kind: Any) -> str:
    kind = kinds.bare(kind)
    name = getattr(kinds.class_of(kind), "__name__", None) or repr(kind)
    if len(members := kinds.members_of(kind)) > 1:
        return " | ".join(sorted(map(_name_of, members)))
    arguments = [getattr(kinds.class_of(argument), "__name__", str(argument)) for argument in get_args(kind)]
    return f"{name}[{', '.join(arguments)}]" if arguments and get_origin(kind) else name


class _Union(NamedTuple):
    allows_none: bool
    named: dict[str, Any]  # The other members, under the names that notes give them.


# Unions are equal whatever the order of their members, and that order matters here, so they are known by identity.
# An entry keeps its type alive, so that no other can get its id.
_unions: dict[int, tuple[Any, _Union | None]] = {}
_MAX_UNIONS = 10_000


def _union_of(kind: Any) -> _Union | None:
    """The members of a type, if it is a union. A long list asks this once for each of its items."""
    if known := _unions.get(id(kind)):
        return known[1]
    members, union = kinds.members_of(kind), None
    if len(members) > 1:
        others = [member for member in members if member is not NoneType]
        named = {_name_of(member): member for member in others}
        union = _Union(NoneType in members, named if len(named) == len(others) else {str(m): m for m in others})
    if len(_unions) >= _MAX_UNIONS:
        _unions.clear()  # A program may make new types without end.
    _unions[id(kind)] = kind, union
    return union


def _read_union(union: _Union, data: bytes, place: Place) -> Any:
    allows_none, named = union
    if allows_none and data == b"null":
        return None
    if len(named) == 1:
        return read(next(iter(named.values())), data, place)
    if place.given is not STORED:
        return _choose_member(named, data, place)
    if (name := place.notes.types.get(place.path)) is None:
        return _guess_member(named, data, place)
    if name not in named:
        raise ValueError(f"Expected `{' | '.join(named)}`, got `{name}`")
    return read(named[name], data, place)


def _choose_member(named: dict[str, Any], data: bytes, place: Place) -> Any:
    """Note the member that gives back the given value. If none does, the check of the whole value says how."""
    own_class = {name: kind for name, kind in named.items() if kinds.class_of(kind) is type(place.given)}
    fits, misfit = [], None
    for name, member in (own_class or named).items():
        trial = Place(Notes(by_name=place.notes.by_name), place.given, place.path)
        try:
            fits.append((name, read(member, data, trial), trial.notes.types))
        except Misfit as error:
            misfit = error
    if not fits:
        raise misfit if own_class and misfit else ValueError(f"Expected `{' | '.join(named)}`")
    equal = (fit for fit in fits if len(fits) == 1 or not difference(place.given, fit[1]))
    name, value, inner_types = next(equal, fits[0])
    place.notes.types.update({place.path: name, **inner_types})
    return value


def _guess_member(named: dict[str, Any], data: bytes, place: Place) -> Any:
    """Read JSON that has no note, because a person wrote it or its type was not yet a union."""
    fits, misfits = {}, []
    for name, member in named.items():
        try:
            fits[name] = read(member, data, place)
        except Misfit as error:
            misfits.append(f"as {name}: {error}")
    if not fits:
        raise Misfit("; ".join(misfits))
    plain = msgspec.json.decode(data)
    fits = {name: value for name, value in fits.items() if not unknown_key(plain, value)} or fits
    first, *others = fits.values()
    if isinstance(plain, dict | list) and any(other != first for other in others):
        raise ValueError(f"it could be any of {', '.join(fits)}; give each a `Literal` field that tells them apart")
    return first


def _read_fields(kind: Any, items: Mapping[Any, Raw], place: Place) -> dict[Any, Any]:
    return {key: read(kinds.item_kind(kind, key), item, place.enter(key)) for key, item in items.items()}


def _read_record(kind: Any, data: bytes, place: Place) -> Any:
    """Build a dataclass or an attrs class as msgspec does, without calling its `__init__`."""
    cls, items = kinds.class_of(kind), msgspec.json.decode(data, type=dict[str, Raw])
    names = kinds.field_names(cls) or ()
    fields = _read_fields(kind, {name: items[name] for name in names if name in items}, place)
    record = cls.__new__(cls)
    for name in names:
        set_field(record, name, fields[name] if name in fields else _default_of(record, name))
    if hasattr(cls, "__attrs_attrs__"):
        import attr

        attr.validate(record)
    run_post_init(record)
    return record


def _default_of(record: Any, name: str) -> Any:
    if dataclasses.is_dataclass(record):
        field = record.__dataclass_fields__[name]
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        if field.default is not dataclasses.MISSING:
            return field.default
    else:
        import attr

        default = attr.fields_dict(type(record))[name].default
        if default is not None and hasattr(default, "takes_self"):
            return default.factory(record) if default.takes_self else default.factory()
        if default is not attr.NOTHING:
            return default
    raise ValueError(f"Object missing required field `{name}`")


def _read_struct(kind: Any, data: bytes, place: Place) -> Any:
    cls = kinds.class_of(kind)
    config, keys = cls.__struct_config__, cls.__struct_encode_fields__
    if config.array_like:
        tag_key = [config.tag_field] if config.tag_field else []
        items = dict(zip([*tag_key, *keys], msgspec.json.decode(data, type=list[Raw]), strict=False))
    else:
        items = msgspec.json.decode(data, type=dict[str, Raw])
    if config.tag_field in items and msgspec.json.decode(items[config.tag_field]) != config.tag:
        raise ValueError(f"Expected the tag {config.tag!r}")
    by_name = {name: items[key] for name, key in zip(cls.__struct_fields__, keys, strict=True) if key in items}
    return cls(**_read_fields(kind, by_name, place))


def _read_mapping(kind: Any, data: bytes, place: Place) -> Any:
    fields = kinds.field_kinds(kind)
    key_kind = get_args(kind)[0] if fields is None and get_args(kind) else str
    items = msgspec.json.decode(data, type=dict[str, Raw])
    if fields is None:
        return _read_fields(kind, {_read_key(key_kind, key, place): item for key, item in items.items()}, place)
    if missing := kinds.class_of(kind).__required_keys__ - items.keys():
        raise ValueError(f"Object missing required field `{min(missing)}`")
    return _read_fields(kind, {key: item for key, item in items.items() if key in fields}, place)


def _read_key(kind: Any, key: str, place: Place) -> Any:
    """JSON's keys are strings, so a number is written in quotes."""
    try:
        return read(kind, write(key), Place(place.notes, path=place.path))
    except Misfit:
        return read(kind, key, Place(place.notes, path=place.path))


def _read_collection(kind: Any, data: bytes, place: Place) -> Any:
    cls, arguments, items = kinds.class_of(kind), get_args(kind), msgspec.json.decode(data, type=list[Raw])
    if cls is tuple and ... not in arguments and len(items) != len(arguments):
        raise ValueError(f"Expected `array` of length {len(arguments)}")
    if issubclass(cls, tuple):
        members = list(_read_fields(kind, dict(enumerate(items)), place).values())
    else:
        item_kind = kinds.item_kind(kind, 0)
        members = [read(item_kind, item, place.enter(index)) for index, item in enumerate(items)]
    if hasattr(cls, "_fields"):
        return cls(*members)
    if cls in (tuple, frozenset):
        return cls(members)
    return set(members) if issubclass(cls, Set) else members
