"""The `Job` base class, and the registry of the classes that this process has defined."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from abc import ABCMeta
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar, Unpack, dataclass_transform, overload

from .context import current_app, refuse_on_loop
from .options import ClassOptions, DispatchOptions, JobOptions
from .payload.kinds import annotated_names, return_type

if TYPE_CHECKING:
    from ..client.ref import JobRef

R = TypeVar("R", covariant=True)

Next = Callable[["Job"], Awaitable[Any]]


class MiddlewareObject(Protocol):
    def handle(self, job: Any, next: Next, /) -> Awaitable[object]: ...


Middleware = MiddlewareObject | Callable[[Any, Next], Awaitable[object]]


class _Handles(Protocol[R]):
    def handle(self) -> R: ...


class Returns(Protocol[R]):
    """A job, seen only for the type of its result."""

    def __result__(self) -> R: ...


registry: dict[str, type[Job]] = {}
_ABSENT = object()


class _JobType(ABCMeta):
    def __setattr__(cls, name: str, value: object) -> None:
        # A second pass of dataclass() would silently drop what field() said in the first.
        if name == "__dataclass_params__" and name in vars(cls):
            raise TypeError(f"{cls.__qualname__} is a Job, and so already a dataclass: remove its @dataclass")
        super().__setattr__(name, value)


@dataclass_transform(field_specifiers=(dataclasses.field,))
class Job(metaclass=_JobType):
    """Subclass this. The fields, declared as in a dataclass, are the payload.

    Class keywords: `name`, `queue`, `priority` (higher first), `max_attempts`, `backoff` (seconds, a list of them
    whose last repeats, or a function of the attempt), `retry_for`, `expires`, `block_on_burial`, and the templates
    `tenant` and `in_order`. Subclasses inherit all but the name. A bad one raises `TypeError` or `ValueError`.
    """

    __job__: ClassVar[JobOptions] = JobOptions()
    __blocking__: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Unpack[ClassOptions]) -> None:
        if unknown := options.keys() - ClassOptions.__annotations__.keys():
            raise TypeError(
                f"{cls.__qualname__} has the unknown option {', '.join(unknown)}: "
                f"the options are {', '.join(ClassOptions.__annotations__)}"
            )
        super().__init_subclass__()
        _check_methods(cls)
        fields = [field.name for field in dataclasses.fields(dataclasses.dataclass(cls))]  # type: ignore[arg-type]
        _check_attributes(cls, fields)
        if options.get("name") is None:
            options["name"] = _default_name(cls)
        cls.__job__ = cls.__job__.inherited_by(options, fields)
        if cls.handle is not Job.handle:
            cls.__blocking__ = not inspect.iscoroutinefunction(cls.handle)
            _register(cls)

    def handle(self) -> Any:
        """Do the work, as `async def` or, in a thread, as `def`. What it returns is the job's result."""
        raise NotImplementedError

    if TYPE_CHECKING:
        # This tells a type checker the result of either kind of handler.
        @overload
        def __result__(self: _Handles[Coroutine[Any, Any, R]]) -> R: ...
        @overload
        def __result__(self: _Handles[R]) -> R: ...
        def __result__(self) -> Any: ...

        def failed(self, error: BaseException) -> Any:
            """Runs as the job is buried, for whatever cause. Like `handle`, it may be `async def` or `def`."""

    else:

        async def failed(self, error):
            """Runs as the job is buried, for whatever cause."""

    def middleware(self) -> Sequence[Middleware]:
        """The layers around `handle`, outermost first."""
        return ()

    async def dispatch(self: Returns[R], **options: Unpack[DispatchOptions]) -> JobRef[R]:
        """Store the job through the open app, and return once it is committed. See `Queuety.dispatch`."""
        return await current_app().dispatch(self, **options)

    def dispatch_sync(self: Returns[R], **options: Unpack[DispatchOptions]) -> JobRef[R]:
        """`dispatch`, for a thread with no event loop. See `Queuety.dispatch_sync`."""
        refuse_on_loop("dispatch_sync()", "await job.dispatch()")
        return current_app().dispatch_sync(self, **options)


@cache
def result_type(job_class: type[Job] | None) -> Any:
    """The type that a job's `handle` declares for its result, or `Any` if there is none or the class is unknown."""
    return return_type(job_class.handle) if job_class else Any


def _check_attributes(cls: type[Job], fields: Sequence[str]) -> None:
    """Refuse a class keyword that was written as an attribute, where it would be ignored."""
    for name in ClassOptions.__annotations__:
        if name in fields:
            continue
        value = inspect.getattr_static(cls, name, _ABSENT)
        # A property or a helper method may have any name, but `backoff()` is how other queues take that option.
        if value is not _ABSENT and (name == "backoff" or not hasattr(value, "__get__")):
            shown = "…" if hasattr(value, "__get__") else repr(value)
            raise TypeError(
                f"`{name}` in the body of {cls.__qualname__} would be ignored: it is a class keyword, as in "
                f"`class {cls.__name__}(Job, {name}={shown})`. If it is your own data, make it a field or rename it"
            )


def _check_methods(cls: type[Job]) -> None:
    for name in ("handle", "failed", "middleware", "dispatch", "dispatch_sync"):
        if any(name in annotated_names(base) for base in cls.__mro__):
            raise TypeError(f"the field `{name}` of {cls.__qualname__} hides the method Job.{name}: rename it")
    for name in ("handle", "failed"):
        method = getattr(cls, name)
        if not callable(method) or inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
            raise TypeError(f"{cls.__qualname__}.{name} must be an `async def` or a `def` that does not yield")
    if not callable(cls.middleware) or inspect.iscoroutinefunction(cls.middleware):
        raise TypeError(f"{cls.__qualname__}.middleware must be a plain method that returns a list")


def _default_name(cls: type) -> str:
    """`module.QualName`, where a script goes by the name that it would be imported under."""
    name, module = cls.__module__, sys.modules.get(cls.__module__)
    if name in ("__main__", "__mp_main__") and module is not None:
        if module.__spec__ is not None:
            name = module.__spec__.name
        elif file := getattr(module, "__file__", None):
            path = Path(file).absolute()
            name = path.stem
            while ((path := path.parent) / "__init__.py").exists():
                name = f"{path.name}.{name}"
    return f"{name}.{cls.__qualname__}"


def _register(cls: type[Job]) -> None:
    # The same class is defined twice by a reload, and by a script that is also imported.
    other = registry.get(cls.__job__.name)
    if other is not None and _default_name(other) != _default_name(cls):
        raise TypeError(
            f"{_default_name(other)} and {_default_name(cls)} are both named {cls.__job__.name!r}: "
            "give one of them another name="
        )
    registry[cls.__job__.name] = cls
