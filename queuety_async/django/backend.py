"""A backend for `django.tasks`, which is in Django 6 and later."""

from __future__ import annotations

import builtins
import inspect
import types
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, ClassVar, TypeVar, Unpack

from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from ..core.context import current_job
from ..core.errors import JobNotFound
from ..core.info import AttemptError, Status
from ..core.job import Job, Middleware, registry
from ..core.options import ClassOptions
from ..worker.tracebacks import format_error
from .project_app import app

F = TypeVar("F", bound=Callable[..., Any])

Layers = Sequence[Middleware] | Callable[..., Sequence[Middleware]]

_STATUSES = {
    Status.PENDING: TaskResultStatus.READY,
    Status.WAITING: TaskResultStatus.READY,
    Status.PROCESSING: TaskResultStatus.RUNNING,
    Status.COMPLETED: TaskResultStatus.SUCCESSFUL,
}


class TaskJob(Job):
    """Each task has a subclass, made where the task is defined. So a worker runs only what its own code declares."""

    args: list[Any]
    kwargs: dict[str, Any]

    task: ClassVar[Any]
    layers: ClassVar[Layers] = ()

    def middleware(self) -> Sequence[Middleware]:
        layers = type(self).layers
        return layers(*self.args, **self.kwargs) if callable(layers) else layers

    def failed(self, error: BaseException) -> None:
        result = self._result(TaskResultStatus.FAILED, finished_at=timezone.now())
        result.errors.append(TaskError(exception_class_path=_path_of(type(error)), traceback=format_error(error)))
        try:
            raise error  # Django's receivers look for the exception that is being handled.
        except BaseException:
            task_finished.send_robust(QueuetyBackend, task_result=result)

    def _result(self, status: TaskResultStatus, **times: datetime) -> Any:
        run = current_job()
        task = self.task.using(queue_name=run.queue)
        return _result_of(task, run.id, status, self.args, self.kwargs, [""] * run.attempt, **times)

    def _start(self) -> tuple[Any, list[Any]]:
        """Returns the task's result so far, and the positional arguments of its function."""
        now = timezone.now()
        result = self._result(TaskResultStatus.RUNNING, started_at=now, last_attempted_at=now)
        return result, [TaskContext(task_result=result), *self.args] if self.task.takes_context else self.args

    def _run_blocking(self) -> Any:
        result, args = self._start()
        task_started.send_robust(QueuetyBackend, task_result=result)
        value = _succeed(result, self.task.func(*args, **self.kwargs))
        task_finished.send_robust(QueuetyBackend, task_result=result)
        return value

    async def _run_async(self) -> Any:
        result, args = self._start()
        await task_started.asend_robust(QueuetyBackend, task_result=result)
        value = _succeed(result, await self.task.func(*args, **self.kwargs))
        await task_finished.asend_robust(QueuetyBackend, task_result=result)
        return value


def job_options(*, middleware: Layers = (), **options: Unpack[ClassOptions]) -> Callable[[F], F]:
    """Put this below `@task`, to give the task middleware and a job's class keywords, such as `max_attempts`.

    `middleware` is a list, or a function of the task's arguments that returns one.
    """
    if taken := options.keys() & {"name", "queue", "priority"}:
        raise TypeError(f"{min(taken)} is Django's to choose: give `priority` and `queue_name` to @task")

    def decorate(function: F) -> F:
        if isinstance(function, Task):
            raise TypeError("@job_options goes below @task, not above it")
        vars(function)["__job_options__"] = middleware, options
        return function

    return decorate


class QueuetyBackend(BaseTaskBackend):
    """Each task is a job named by its function's path. It has one attempt, unless `job_options` says otherwise."""

    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Django calls this as each task is defined, which is when its job class is made."""
        super().validate_task(task)
        known = registry.get(task.module_path)
        if known is not None and not issubclass(known, TaskJob):
            raise InvalidTask(f"a Job is already named {task.module_path!r}: give it another name=")
        if known is None or known.task.func is not task.func:
            _define_job(task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        job = _job_class(task.module_path)(args, kwargs)
        at = task.run_after
        at = timezone.make_aware(at) if at is not None and timezone.is_naive(at) else at
        ref = app.dispatch_sync(job, queue=task.queue_name, priority=int(task.priority), at=at)
        result = _result_of(task, ref.id, TaskResultStatus.READY, args, kwargs, [], enqueued_at=timezone.now())
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """A task that was enqueued in a transaction has no result until that commits."""
        try:
            info = app.call_sync(app.job(int(result_id)).info)
            declared = _job_class(info.name).task
        except (JobNotFound, LookupError, ValueError):
            raise TaskResultDoesNotExist(result_id) from None
        result = _result_of(
            declared.using(priority=info.priority, queue_name=info.queue, backend=self.alias),
            info.id,
            _STATUSES.get(info.status, TaskResultStatus.FAILED),
            info.payload["args"],
            info.payload["kwargs"],
            [str(info.worker or "")] * info.attempts,
            enqueued_at=info.created_at,
            started_at=info.started_at,
            last_attempted_at=info.started_at,
            finished_at=info.finished_at,
        )
        result.errors.extend(map(_task_error, info.errors))
        object.__setattr__(result, "_return_value", info.result)
        return result


def _define_job(task: Any) -> None:
    layers, options = getattr(task.func, "__job_options__", ((), {}))
    if "retry_for" not in options:
        options = {"max_attempts": 1} | options
    body = {
        "__module__": task.func.__module__,
        "handle": TaskJob._run_async if inspect.iscoroutinefunction(task.func) else TaskJob._run_blocking,
        "task": task,
        "layers": layers,
    }
    types.new_class(task.name, (TaskJob,), options | {"name": task.module_path}, lambda names: names.update(body))


def _job_class(name: str) -> type[TaskJob]:
    """Raises `LookupError` unless this process has defined the task. Nothing is imported for a stored name."""
    if not issubclass(found := registry[name], TaskJob):
        raise LookupError(name)
    return found


def _result_of(
    task: Any, id: int, status: TaskResultStatus, args: Any, kwargs: Any, workers: list[str], **times: datetime | None
) -> Any:
    unset: dict[str, Any] = dict.fromkeys(("enqueued_at", "started_at", "last_attempted_at", "finished_at"))
    fields = {
        "args": args,
        "kwargs": kwargs,
        "backend": task.backend,
        "errors": [],
        "worker_ids": workers,
        **unset,
        **times,
    }
    return TaskResult(task=task, id=str(id), status=status, **fields)


def _succeed(result: Any, returned: object) -> Any:
    value = normalize_json(returned)
    for name, new in {
        "_return_value": value,
        "status": TaskResultStatus.SUCCESSFUL,
        "finished_at": timezone.now(),
    }.items():
        object.__setattr__(result, name, new)
    return value


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _task_error(error: AttemptError) -> TaskError:
    """Django imports the path that it is given, so that must be of a class which this process already has."""
    paths = [_path_of(kind) for kind in _subclasses(BaseException) if kind.__qualname__ == error.type]
    # A traceback spells out the module of every class but the built-in ones.
    shown = [path for path in paths if f"\n{path}" in f"\n{error.traceback}"] or [
        path for path in paths if path.startswith(f"{builtins.__name__}.")
    ]
    return TaskError(exception_class_path=shown[0] if shown else _path_of(Exception), traceback=error.traceback)


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))
