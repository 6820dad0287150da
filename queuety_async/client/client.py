"""`Client`: the parts that an open app needs in order to dispatch jobs and follow them."""

from __future__ import annotations

from ..postgres.database import Database
from .announcer import Announcer
from .dispatch import Dispatcher
from .results import ResultWaiter


class Client:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.announcer = Announcer(db)
        self.dispatcher = Dispatcher(db, self.announcer)
        self.results = ResultWaiter(db)

    async def close(self) -> None:
        try:
            await self.results.close()
        finally:
            await self.dispatcher.close()
            await self.announcer.close()
