"""A stand-in that records dispatches, for tests of the code that makes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any, NoReturn, Self, TypeVar, Unpack
from unittest.mock import patch

from ..app import Queuety
from ..client.ref import JobRef
from ..client.rows import Options, Row
from ..core.checks import name_of
from ..core.context import stand_ins
from ..core.errors import ConfigurationError
from ..core.job import Job
from ..core.options import DispatchOptions, StartOptions
from ..core.payload import decode
from ..flows import Flow, FlowRef
from ..schedules import ScheduleNotFound, Schedules
from ..schedules.definition import TickOptions
from ..worker import Worker
from .callers import PassingCallers

T = TypeVar("T", bound=Job)


@dataclasses.dataclass(frozen=True)
class Dispatched:
    """One recorded job, as its handler would see it. `options` are the dispatch's, over those of the class."""

    job: Any
    options: dict[str, Any]


class FakeQueue:
    """Within `with FakeQueue() as fake:`, every app in the process records its dispatches here.

    Apps open without a database and their workers do nothing, so a web app's lifespan runs as it is.
    Payloads and options are checked as in a real dispatch, and raise the same errors. `acquire` passes at once.
    """

    def __init__(self) -> None:
        self.records: list[Dispatched] = []
        """Every job that was dispatched, in order, with those of chains and batches."""
        self.flows: list[Flow] = []
        """Every chain and batch that was dispatched."""
        self.schedules: dict[str, Dispatched] = {}
        """The job and the options of each schedule that was put and has not been deleted."""
        self.paused_schedules: set[str] = set()
        self._ids = count(1)
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        async def dispatch(app: Queuety, job: Job, **options: Unpack[DispatchOptions]) -> JobRef[Any]:
            return (await dispatch_many(app, [job], **options))[0]

        async def dispatch_many(
            app: Queuety, jobs: Iterable[Job], **options: Unpack[DispatchOptions]
        ) -> list[JobRef[Any]]:
            checked = Options(options)
            return [app.job(id) for id in self._record([(job, checked.row(job, None)) for job in jobs], options)]

        async def dispatch_flow(app: Queuety, flow: Flow, **options: Unpack[StartOptions]) -> FlowRef:
            # The rows of its callbacks come last, and are not dispatched yet.
            ids = self._record(zip(flow.jobs, flow.rows(options), strict=False), options)
            self.flows.append(flow)
            return FlowRef(app, len(self.flows), ids)

        recorders: dict[str, Any] = {each.__name__: each for each in (dispatch, dispatch_many, dispatch_flow)}
        self._undo.enter_context(patch.multiple(Queuety, _open=_do_nothing, _opened=_no_database, **recorders))
        self._undo.enter_context(patch.multiple(Worker, __aenter__=_open_app_only, __aexit__=_close_app_only))
        self._undo.enter_context(patch.object(Queuety, "callers", property(lambda _: PassingCallers())))
        self._fake_schedules()
        stand_ins.append(Queuety())
        self._undo.callback(stand_ins.pop)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _fake_schedules(self) -> None:
        async def put(
            of: Schedules, name: str, job: Job, *, connection: Any = None, **options: Unpack[TickOptions]
        ) -> None:
            payload = of._storable(name, job, options).row.payload
            self.schedules[name] = Dispatched(decode(type(job), payload), dict(options))

        async def delete(of: Schedules, name: str, *, connection: Any = None) -> bool:
            of._refuse_declared(name)
            self.paused_schedules.discard(name)
            return self.schedules.pop(name, None) is not None

        async def pause(of: Schedules, name: str, *, connection: Any = None) -> bool:
            was_paused = is_paused(of, name)
            self.paused_schedules.add(name)
            return not was_paused

        async def resume(of: Schedules, name: str, *, connection: Any = None) -> bool:
            was_paused = is_paused(of, name)
            self.paused_schedules.discard(name)
            return was_paused

        def is_paused(of: Schedules, name: str) -> bool:
            if name_of("name", name) not in self.schedules and name not in of._declarations:
                raise ScheduleNotFound(f"there is no schedule {name!r}: none was put, and the app declares none")
            return name in self.paused_schedules

        self._undo.enter_context(patch.multiple(Schedules, put=put, delete=delete, pause=pause, resume=resume))

    def _record(self, jobs: Iterable[tuple[Job, Row]], options: Mapping[str, object]) -> list[int]:
        ids = []
        for job, row in jobs:
            settled = {name: getattr(row.settings, name) for name in ("queue", "priority", "max_attempts")}
            keys = {
                "tenant": row.settings.tenant,
                "in_order": None if "debounce" in options else row.settings.order_key,
            }
            settled |= {name: key for name, key in keys.items() if key is not None}
            self.records.append(Dispatched(decode(type(job), row.payload), {**options, **settled}))
            ids.append(next(self._ids))
        return ids

    def dispatched(self, wanted: type[T] | T, where: Callable[[T], object] | None = None, /, **options: Any) -> list[T]:
        """The recorded jobs of a class, or equal to an instance, for which `where` is true.

        Keywords are dispatch options that must be equal, as in `queue="mail"`. Raises `TypeError` for any other.
        """
        if unknown := options.keys() - DispatchOptions.__optional_keys__:
            raise TypeError(
                f"{', '.join(unknown)} is not a dispatch option: to match fields, pass a job or a function of one"
            )
        if not issubclass(wanted if isinstance(wanted, type) else type(wanted), Job):
            raise TypeError(f"expected a job or its class, not {wanted!r}")
        return [
            record.job
            for record in self.records
            if (isinstance(record.job, wanted) if isinstance(wanted, type) else record.job == wanted)
            and all(record.options.get(name) == value for name, value in options.items())
            and (where is None or where(record.job))
        ]

    def assert_dispatched(
        self,
        wanted: type[T] | T,
        where: Callable[[T], object] | None = None,
        /,
        times: int | None = None,
        **options: Any,
    ) -> None:
        """Raises `AssertionError` unless `dispatched` finds a job, or exactly `times` of them."""
        __tracebackhide__ = True
        found = len(self.dispatched(wanted, where, **options))
        if not found if times is None else found != times:
            what = getattr(wanted, "__qualname__", wanted)
            self._fail(
                f"expected {'at least 1' if times is None else times} of {what}"
                f"{f' with {options}' if options else ''}{' for which the function is true' if where else ''}, "
                f"and found {found}"
            )

    def assert_not_dispatched(
        self, wanted: type[T] | T, where: Callable[[T], object] | None = None, /, **options: Any
    ) -> None:
        """Raises `AssertionError` if `dispatched` finds a job."""
        __tracebackhide__ = True
        self.assert_dispatched(wanted, where, times=0, **options)

    def assert_nothing_dispatched(self) -> None:
        """Raises `AssertionError` if anything was recorded."""
        __tracebackhide__ = True
        if self.records or self.flows:
            self._fail("expected no dispatch")

    def _fail(self, message: str) -> NoReturn:
        __tracebackhide__ = True
        lines = [f"\n  {record.job!r} {record.options}" for record in self.records[:20]]
        raise AssertionError(f"{message}. Dispatched: {len(self.records)}{''.join(lines)}")


async def _do_nothing(*_: object) -> None:
    return None


def _no_database(_app: Queuety) -> NoReturn:
    raise ConfigurationError("FakeQueue only records dispatches: to run or follow jobs, use the `queuety` fixture")


async def _open_app_only(worker: Worker) -> Worker:
    await worker.app.__aenter__()
    return worker


async def _close_app_only(worker: Worker, *_: object) -> None:
    await worker.app.__aexit__()
