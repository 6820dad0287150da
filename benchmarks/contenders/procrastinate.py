from typing import ClassVar

from procrastinate import App, PsycopgConnector

from . import PythonContender


class Adapter(PythonContender):
    package = "procrastinate"
    modes: ClassVar = {"plain": "concurrency 10, an autocommit pool of 10"}
    share = 0.02
    busy = "SELECT EXISTS (SELECT FROM procrastinate_jobs WHERE status = 'doing')"
    queued = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'todo'"
    succeeded = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'"

    async def connect(self) -> None:
        # Autocommit in the pool's `kwargs` would clash with the listener's own.
        connector = PsycopgConnector(conninfo=self.dsn, min_size=10, configure=lambda c: c.set_autocommit(True))
        self.app = App(connector=connector)

        @self.app.task(name="noop")
        async def noop(number: int) -> None:
            self.started(number)

        self.task = noop
        await self.app.open_async()

    async def install(self) -> None:
        await self.app.schema_manager.apply_schema_async()

    async def dispatch(self, number: int) -> None:
        await self.task.defer_async(number=number)

    async def dispatch_many(self, numbers: range) -> None:
        await self.task.batch_defer_async(*({"number": number} for number in numbers))

    async def work(self) -> None:
        await self.app.run_worker_async(concurrency=10, install_signal_handlers=False)
