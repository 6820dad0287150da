"""The module that `queuety-async worker` is given, so that it is timed just as a worker inside a program is."""

import os
import sys
import tempfile
from typing import Self

from queuety_async import Queuety

from ..harness import Parent
from .queuety import Adapter
from .roles import start_counter


class App(Queuety):
    """When it is first opened, it waits for the parent as the role `worker` does."""

    parent: Parent | None = None

    async def __aenter__(self) -> Self:
        if self.parent:
            return await super().__aenter__()
        self.parent = Parent()
        Adapter.started = staticmethod(start_counter(self.parent, **await self.parent.receive()))
        await self.parent.receive()
        await super().__aenter__()
        with tempfile.TemporaryFile() as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        self.parent.send("ready")
        await self.parent.receive()
        return self


app = App()
