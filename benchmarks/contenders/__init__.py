"""One adapter for each queue. Every job carries one integer, and its handler only reports it."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from typing import Any, ClassVar

from ..harness import Child, child
from . import roles

US = "queuety"
GRAPHILE = "graphile"
PYTHON_PEERS = ("pgqueuer", "chancy", "awa", "oban", "procrastinate", "dbos")
NAMES = (US, GRAPHILE, *PYTHON_PEERS)
#: In the mode "steps", each job has this many steps that do nothing, each durable before the next begins.
STEPS = 10
#: Modes with many keys spread their jobs over this many.
KEYS = 1000


class Contender(ABC):
    """What a measurement needs of a queue in any language."""

    package: ClassVar[str]
    #: The modes that it has, each with a description of its settings.
    modes: ClassVar[dict[str, str]]
    #: The fraction of the jobs that it drains, so that a slow contender takes no longer than a fast one.
    share: ClassVar[float] = 1
    #: Whether to run ANALYZE on the filled queue.
    analyze: ClassVar[bool] = True
    #: SQL: is any of the `{jobs}` jobs unfinished? It is polled, so it must be cheap.
    busy: ClassVar[str]
    #: SQL: how many jobs wait to run, and how many have succeeded.
    queued: ClassVar[str]
    succeeded: ClassVar[str]

    @classmethod
    @abstractmethod
    def version(cls) -> str:
        """The version that is installed."""

    @classmethod
    @abstractmethod
    def start(cls, role: str, dsn: str, mode: str, **options: Any) -> AbstractAsyncContextManager[Child]:
        """Start a process that plays one of the roles in `roles.py`."""


class PythonContender(Contender):
    """A queue that the functions of `roles.py` drive themselves."""

    #: Called by the handler with the job's number.
    started: Callable[[int], None]

    def __init__(self, dsn: str, mode: str) -> None:
        self.dsn = dsn
        self.mode = mode

    @classmethod
    def version(cls) -> str:
        return version(cls.package)

    @classmethod
    def start(cls, role: str, dsn: str, mode: str, **options: Any) -> AbstractAsyncContextManager[Child]:
        return child(roles.play, cls.__module__, role, dsn, mode, options)

    @abstractmethod
    async def connect(self) -> None:
        """Open connections, which last as long as the process."""

    @abstractmethod
    async def install(self) -> None:
        """Create the schema."""

    @abstractmethod
    async def dispatch(self, number: int) -> None:
        """Commit one job."""

    @abstractmethod
    async def dispatch_many(self, numbers: range) -> None:
        """Commit many jobs in one call."""

    @abstractmethod
    async def work(self) -> None:
        """Run a worker until the process is killed."""


def load(name: str) -> type[Contender]:
    return importlib.import_module(f"{__name__}.{name}").Adapter
