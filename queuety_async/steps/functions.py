"""Calling a step's function, and storing what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, get_args, get_origin
from weakref import WeakKeyDictionary

import anyio

from ..core.errors import Bury, PayloadError
from ..core.payload import encode_value, return_type

running_step: ContextVar[str | None] = ContextVar("running_step", default=None)

_signatures: WeakKeyDictionary[object, tuple[bool, Any]] = WeakKeyDictionary()


def describe(function: Callable[..., Any]) -> tuple[bool, Any]:
    """Whether a function is async, and the type of its result."""
    while isinstance(function, partial):
        function = function.func
    function = getattr(function, "__func__", function)
    try:
        return _signatures[function]
    except (KeyError, TypeError):
        pass
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    kind = function if isinstance(function, type) else return_type(function)
    if not is_async and get_origin(kind) in (Awaitable, Coroutine):
        kind = get_args(kind)[-1]
    with suppress(TypeError):  # Not every callable can be hashed, or weakly referred to.
        _signatures[function] = is_async, kind
    return is_async, kind


async def call(name: str, function: Callable[..., Any], args: tuple[Any, ...], is_async: bool) -> Any:
    token = running_step.set(name)
    try:
        if is_async:
            return await function(*args)
        value = await anyio.to_thread.run_sync(function, *args)
        # A lambda, or a decorator, may hide an async function.
        return await value if inspect.isawaitable(value) else value
    finally:
        running_step.reset(token)


def encode_result(name: str, value: Any, kind: Any) -> str:
    """Raises `Bury` if the value cannot be stored, since a retry would pay for the call again and fare no better."""
    try:
        return encode_value(value, kind)
    except PayloadError as error:
        raise Bury(f"the result of the step {name!r} cannot be stored: {error}") from error
