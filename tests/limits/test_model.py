"""Random stacks of middleware, failures and cancellations, checked against a simple model."""

import asyncio
import random
import time
from collections import defaultdict

import pytest

from queuety_async import Defer, Job, current_job
from queuety_async.middleware import (
    BuryOn,
    ConcurrencyLimited,
    RateLimited,
    ThrottlesExceptions,
    Timeout,
    UniqueJob,
    WithoutOverlapping,
)
from tests.support import eventually, sql

LAYERS = {
    "fast": RateLimited(6, 0.05, "a"),
    "slow": RateLimited(15, 0.3, "a"),
    "other": RateLimited(2, 0.03, "b"),
    "three": ConcurrencyLimited(3, "a"),
    "row": WithoutOverlapping("a", wait=True),
    "advisory": UniqueJob("a", wait=True),
    "skipping row": WithoutOverlapping("b"),
    "skipping advisory": UniqueJob("b"),
    "throttle": ThrottlesExceptions(4, 0.05 / 60, "a"),
    "timeout": Timeout(20),
    "bury": BuryOn(KeyError),
}
AT_ONCE = {"three": 3, "row": 1, "advisory": 1, "skipping row": 1, "skipping advisory": 1}
MAX_ATTEMPTS = 2


class Scripted(Job, max_attempts=MAX_ATTEMPTS, backoff=0.01):
    layers: list[str]
    script: list[str]  # what each call of the handler does; after that, it succeeds
    seconds: float

    def middleware(self):
        return [LAYERS[name] for name in self.layers]

    async def handle(self):
        spans = current_job().app.state.spans[current_job().id]
        step = self.script[len(spans)] if len(spans) < len(self.script) else "succeed"
        spans.append(span := [time.monotonic(), None])
        try:
            await asyncio.sleep(self.seconds)
        finally:
            span[1] = time.monotonic()
        if step != "succeed":
            raise {"defer": Defer(0.01), "fail": OSError(), "fatal": KeyError()}[step]


def predict(job):
    """The final status, attempts and handler calls of a job that is neither skipped nor cancelled."""
    attempt = 1
    for calls, step in enumerate(job.script, 1):
        if step != "defer" and (attempt == MAX_ATTEMPTS or (step == "fatal" and "bury" in job.layers)):
            return "buried", attempt, calls
        attempt += step != "defer"
    return "completed", attempt, len(job.script) + 1


@pytest.mark.parametrize("seed", range(6))
async def test_no_limit_is_exceeded_and_every_job_ends_as_predicted(app, seed):
    rng = random.Random(seed)
    stacks = [rng.sample(sorted(LAYERS), rng.randint(1, 4)) for _ in range(6)]
    jobs = [
        Scripted(
            rng.choice(stacks), rng.choices(["defer", "fail", "fatal"], k=rng.choice([0, 0, 1, 2])), rng.random() / 200
        )
        for _ in range(100)
    ]
    app.state.spans = spans = defaultdict(list)
    async with app.worker(concurrency=7), app.worker(concurrency=20), app.worker(concurrency=3):
        refs = [await job.dispatch(priority=rng.randint(0, 2)) for job in jobs]
        cancelled = {ref for ref in rng.sample(refs, 15) if await ref.cancel()}
        await eventually(lambda: sql(app, "SELECT WHERE NOT EXISTS (SELECT FROM queuety.live)"), 60)

    for job, ref in zip(jobs, refs, strict=True):
        info = await ref.info()
        excused = {"cancelled"} if ref in cancelled else set()
        excused |= {"skipped" for name in job.layers if name.startswith("skipping")}
        assert info.status in excused or (info.status, info.attempts, len(spans[ref.id])) == predict(job)
    for name, layer in LAYERS.items():
        runs = sorted(s for job, ref in zip(jobs, refs, strict=True) if name in job.layers for s in spans[ref.id])
        for moment, _ in runs:
            if name in AT_ONCE:
                assert sum(start <= moment < end for start, end in runs) <= AT_ONCE[name], name
            elif isinstance(layer, RateLimited):
                assert sum(moment <= start < moment + layer.window for start, _ in runs) <= layer.max, name
