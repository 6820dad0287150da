"""The job that the dashboard's tests dispatch."""

from queuety_async import Job, current_job
from queuety_async.middleware import ConcurrencyLimited, RateLimited, ThrottlesExceptions
from tests.support import eventually, held_until

MARKUP = "\"'><img src=x onerror=alert(1)>{{7*7}}&amp;"


class Mail(Job, name="mail", max_attempts=1):
    text: str = ""
    fails: bool = False
    held: bool = False
    under: str = ""

    def middleware(self):
        key = self.text or None
        layers = {"rate": RateLimited(1, 3600, key), "one": ConcurrencyLimited(1, key)}
        return [(layers | {"throttle": ThrottlesExceptions(1, 60, key)})[self.under]] if self.under else []

    async def handle(self):
        if self.held:
            current_job().progress(3, 4, self.text)
            await held_until()
        if self.fails and not getattr(current_job().app.state, "mended", False):
            raise ConnectionError(f"cannot send {self.text}")
        return self.text


async def buried(app, **options):
    ref = await Mail(fails=True).dispatch(**options)
    await app.worker().drain()
    return ref


async def reports_progress(ref):
    async def has_progress():
        return (await ref.info()).progress

    await eventually(has_progress)
