"""Jobs that the tests of this folder share."""

from queuety_async import Job, current_job


class Quick(Job, max_attempts=1):
    n: int = 0

    async def handle(self) -> int:
        return self.n


class Held(Job, max_attempts=1):
    """It runs until the test sets its `release` fixture."""

    n: int = 0

    async def handle(self):
        await current_job().app.state.release.wait()
