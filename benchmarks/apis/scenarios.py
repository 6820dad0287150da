"""Each scenario drives one mock API, and returns a line of figures."""

import asyncio
import random
from contextlib import suppress
from itertools import pairwise
from statistics import median
from time import monotonic, process_time
from typing import NamedTuple

from aiohttp import ClientResponseError

from queuety_async import Guard, Queuety, acquire
from queuety_async.admin import Admin

from ..fleet import until, value
from .jobs import MINUTE, REQUESTS, TOKENS, WINDOW, Adaptive, Guarded, Summarise, call, llm_limits, session

QUOTA = 40
SETTLING, STEADY, FOLLOWING = 10, 50, 60
OUTAGE = 60
BURIED = "status = 'buried'"
SPENT = "json_array_length(errors::json) > 0"


class Entry(NamedTuple):
    at: float
    status: int
    tokens: int


async def configure(api: str, **settings: object) -> None:
    async with session().put(f"/{api}", json=settings):
        pass


async def log_of(api: str) -> list[Entry]:
    async with session().get(f"/{api}") as response:
        return [Entry(*entry) for entry in await response.json()]


async def first_call(api: str) -> float:
    async with asyncio.timeout(60):
        while not (log := await log_of(api)):
            await asyncio.sleep(0.1)
    return log[0].at


def between(log: list[Entry], start: float, end: float, status: int | None = None) -> list[Entry]:
    return [entry for entry in log if start <= entry.at < end and status in (None, entry.status)]


async def count_jobs(app: Queuety, api: str, condition: str) -> object:
    return await value(app, f"SELECT count(*) FROM queuety.jobs WHERE queue = $1 AND {condition}", api)


async def tokens(app: Queuety, backlog: int) -> str:
    """Jobs and web requests share both limits. Their estimates are from one to three times what they use."""
    dice, waits = random.Random(1), []

    def draw() -> tuple[int, int]:
        used = dice.randint(200, 1000)
        return used, int(used * dice.uniform(1, 3))

    async def web_request(used: int, estimate: int) -> None:
        began = monotonic()
        async with acquire(*llm_limits(estimate)) as permit:
            waits.append((began, monotonic()))
            with suppress(ClientResponseError):
                await call("llm", used)
            permit.settle("llm:tokens", used)

    await configure("llm", calls=REQUESTS, tokens=TOKENS, window=MINUTE, latency=0.1)
    await app.dispatch_many(Summarise(*draw()) for _ in range(backlog))
    start = await first_call("llm")
    end = start + 10 * MINUTE
    async with asyncio.TaskGroup() as requests:
        while monotonic() < end:
            requests.create_task(web_request(*draw()))
            await asyncio.sleep(dice.expovariate(2))
    await Admin(app).pause("llm")
    log = await log_of("llm")
    used = sum(entry.tokens for entry in between(log, start, end, 200)) / (10 * TOKENS)
    seconds = [admitted - began for began, admitted in waits]
    ahead = [len(between(log, *wait)) for wait in waits]
    return (
        f"Tokens, with a backlog of {backlog:,}: {used:.1%} used, {sum(e.status == 429 for e in log)} refused. "
        f"{len(waits)} web requests waited a median of {median(seconds):.2f} s and at most {max(seconds):.2f} s, of a "
        f"{WINDOW:g} s window; a median of {median(ahead):g} calls went meanwhile, and at most {max(ahead)}"
    )


async def adaptive(app: Queuety, is_fixed: bool, retry_after: bool, honours: bool) -> str:
    """The limit says ten times the quota, which later doubles."""
    api = ", ".join(
        ["fixed" if is_fixed else "sliding"] + ["Retry-After"] * retry_after + ["HonoursRetryAfter"] * honours
    )
    await configure(api, calls=QUOTA, is_fixed=is_fixed, retry_after=retry_after)
    await app.dispatch_many([Adaptive(api, honours)] * 8000, queue=api)
    start = await first_call(api) + SETTLING
    await asyncio.sleep(start + STEADY - monotonic())
    await configure(api, calls=2 * QUOTA)
    doubled = monotonic()
    await asyncio.sleep(FOLLOWING)
    await Admin(app).pause(api)

    log = await log_of(api)
    steady = between(log, start, start + STEADY)
    accepted = sum(entry.status == 200 for entry in steady)
    rates = {t: len(between(log, doubled + t - 5, doubled + t, 200)) / 5 for t in range(5, FOLLOWING + 1)}
    followed = next((f"in {t} s" for t, rate in rates.items() if rate >= 0.85 * 2 * QUOTA), "never")
    spent = await count_jobs(app, api, SPENT)
    return (
        f"Adaptive ({api}): {accepted / STEADY / QUOTA:.1%} of the quota, {1 - accepted / len(steady):.1%} refused, "
        f"{spent} attempts spent; reached 85% of a doubled quota {followed}"
    )


async def outage(app: Queuety, after_calls: int) -> str:
    """The API goes down for a minute, with 1,000 jobs still to run."""
    api = f"down after {after_calls} calls"
    await configure(api, failure_rate=0 if after_calls else 1, latency=0.1)
    await app.dispatch_many([Guarded(api)] * after_calls, queue=api)
    await all_finished(app, api)
    await configure(api, failure_rate=1)
    await app.dispatch_many([Guarded(api)] * 1000, queue=api)
    began = monotonic()
    await until(app, f"SELECT count(*) > 0 FROM queuety.gates WHERE key = '{api}' AND ceiling = 1")
    opened = monotonic()
    await asyncio.sleep(began + OUTAGE - opened)
    await configure(api, failure_rate=0)
    mended = monotonic()
    await all_finished(app, api)

    log = await log_of(api)
    return (
        f"Breaker ({api}): {len(between(log, began, opened))} failed calls before it opened and "
        f"{len(between(log, opened, mended))} after, {await count_jobs(app, api, BURIED)} jobs buried, "
        f"{await count_jobs(app, api, SPENT)} attempts spent; "
        f"all had finished {log[-1].at - mended:.0f} s after the outage"
    )


async def flaky(app: Queuety) -> str:
    """One call in twenty fails. A breaker that opens stays so for a second, and defers the job that opened it."""
    api = "flaky"
    await configure(api, failure_rate=0.05)
    for _ in range(300):
        await app.dispatch_many([Guarded(api)] * 10, queue=api)
        await asyncio.sleep(0.2)
    log = await log_of(api)
    return (
        f"Breaker (5% failures): {sum(entry.status == 500 for entry in log)} of {len(log):,} calls failed, "
        f"{await count_jobs(app, api, 'deferrals > 0')} jobs deferred, "
        f"longest gap between calls {max(b.at - a.at for a, b in pairwise(log)):.2f} s"
    )


async def all_finished(app: Queuety, api: str) -> None:
    await until(app, f"SELECT NOT EXISTS (SELECT FROM queuety.live WHERE queue = '{api}')", 0.5)


async def callers(guard: Guard, tasks: int, seconds: float) -> str:
    """Tasks pass a guard that always has room, over and over."""
    passes = 0

    async def repeat(end: float) -> None:
        nonlocal passes
        while monotonic() < end:
            async with acquire(guard):
                passes += 1

    await repeat(monotonic() + 0.3)
    passes, began, cpu = 0, monotonic(), process_time()
    await asyncio.gather(*[repeat(began + seconds) for _ in range(tasks)])
    return (
        f"acquire({type(guard).__name__}), {tasks} at a time: {passes / (monotonic() - began):,.0f} a second, "
        f"{1e6 * (process_time() - cpu) / passes:.0f} µs of Python each"
    )
