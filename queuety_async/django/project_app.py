"""The app of a Django project."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar, Unpack

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

from ..app import Queuety
from ..blocking.background import is_background
from ..client.ref import JobRef
from ..core.context import open_apps, running_loop
from ..core.job import Returns
from ..core.options import DispatchOptions, StartOptions
from ..flows import Flow, FlowRef
from .databases import dsn_of

R = TypeVar("R")


class DjangoApp(Queuety):
    """It keeps its jobs in one of `DATABASES`, and its dispatches join that database's `transaction.atomic()`.

    Django has no lifespan in which to open an app. So an async view's dispatch goes to the thread in which its ORM
    calls run, as they do.
    """

    database = DEFAULT_DB_ALIAS

    def _default_dsn(self) -> str:
        # It is read at each opening, since a test run changes the database's name.
        return dsn_of(self.database)

    def _ambient_connection(self) -> object | None:
        if self.dsn or self.database not in connections:  # The app has been pointed at another database.
            return None
        connection = connections[self.database]
        is_manual = not (connection.autocommit if connection.connection else connection.settings_dict["AUTOCOMMIT"])
        return connection if connection.in_atomic_block or is_manual else None

    def _is_open_here(self) -> bool:
        return open_apps.get(self) is running_loop() or is_background(running_loop())

    async def dispatch(self, job: Returns[R], **options: Unpack[DispatchOptions]) -> JobRef[R]:
        if self._is_open_here():
            return await super().dispatch(job, **options)
        return await sync_to_async(lambda: self.dispatch_sync(job, **options))()

    async def dispatch_many(self, jobs: Iterable[Returns[R]], **options: Unpack[DispatchOptions]) -> list[JobRef[R]]:
        if self._is_open_here():
            return await super().dispatch_many(jobs, **options)
        return await sync_to_async(lambda: self.dispatch_many_sync(jobs, **options))()

    async def dispatch_flow(self, flow: Flow, **options: Unpack[StartOptions]) -> FlowRef:
        if self._is_open_here():
            return await super().dispatch_flow(flow, **options)
        return await sync_to_async(lambda: self.dispatch_flow_sync(flow, **options))()


app = DjangoApp()
