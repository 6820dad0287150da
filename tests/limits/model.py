"""A random workload, and a judge of admission's four rules that sees only what the handlers record.

Backlogs keep a shared limit and two locks busy from first to last. Visitors with random stacks must get through them.
Idleness and fairness are judged by order and by counts, so a slow machine changes no verdict.
"""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass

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

from .limited import all_claimed

MAX_ATTEMPTS = 2
BACKLOG = 500
QUEUES = "north", "south"
# A job that is on its way to another worker, or is being checked after a deploy, may be passed by a few.
MAX_OVERTAKEN = 10


class Violation(AssertionError):
    """Its message begins with the rule that was broken."""


@dataclass(frozen=True)
class Limit:
    """It allows a cost of `most` at a time, or in any `window` seconds. With `lock`, it is that kind of lock."""

    most: int
    window: float | None = None
    lock: type | None = None

    def guard(self, key, cost):
        if self.lock:
            return self.lock(key, wait=key != "skipping")
        weight = {} if cost == 1 else {"cost": cost}
        if self.window:
            return RateLimited(self.most, self.window, key, **weight)
        return ConcurrencyLimited(self.most, key, **weight)


async def custom(job, next):
    await asyncio.sleep(0)
    return await next(job)


OTHER_LAYERS = {
    "custom": custom,
    "throttle": ThrottlesExceptions(4, 0.05 / 60, "throttle"),
    "timeout": Timeout(120),
    "bury": BuryOn(KeyError),
}


@dataclass
class Run:
    job: "Scripted"
    start: float
    end: float = float("inf")


class Scripted(Job, max_attempts=MAX_ATTEMPTS, backoff=0.01):
    group: str
    number: int
    stack: dict[str, int]  # These are its layers, from the outermost, each with its cost.
    seconds: float
    script: list[str]  # This is what each call of the handler does. After that, it succeeds.

    def middleware(self):
        limits = current_job().app.state.model.limits
        return [OTHER_LAYERS.get(key) or limits[key].guard(key, cost) for key, cost in self.stack.items()]

    async def handle(self):
        model = current_job().app.state.model
        steps = self.script[model.calls[self.group, self.number] :]
        model.calls[self.group, self.number] += 1
        model.runs.append(run := Run(self, time.monotonic()))
        try:
            await (model.is_over.wait() if self.group == "squatter" else asyncio.sleep(self.seconds))
        finally:
            run.end = time.monotonic()
        if steps:
            raise {"defer": Defer(0.01), "fail": OSError(), "fatal": KeyError()}[steps[0]]

    def predict(self):
        """Its final status, attempts and calls, unless it is skipped or cancelled."""
        attempt = 1
        for calls, step in enumerate(self.script, 1):
            if step != "defer" and (attempt == MAX_ATTEMPTS or (step == "fatal" and "bury" in self.stack)):
                return "buried", attempt, calls
            attempt += step != "defer"
        return "completed", attempt, len(self.script) + 1


class Visitor(Scripted):
    """It has a class of its own, since it would otherwise rightly wait behind a backlog that has the same keys."""


class Model:
    def __init__(self, app, seed, patience=30):
        """A backlog that starts nothing for `patience` seconds has been left idle."""
        self.app, self.patience = app, patience
        self.rng = rng = random.Random(seed)
        self.has_tenants, self.has_costs = seed % 2 == 1, seed % 4 >= 2
        self.runs, self.calls, self.is_over = [], Counter(), asyncio.Event()
        locks = [Limit(1), Limit(1, lock=WithoutOverlapping), Limit(1, lock=UniqueJob)]
        self.limits = {
            "shared": rng.choice([Limit(4), Limit(6, 0.05)]),
            "left": rng.choice(locks),
            "right": rng.choice(locks),
            "short": Limit(3, rng.choice([0.02, 0.1])),
            "hourly": Limit(2, 3600),
            "squatted": Limit(1),
            "skipping": rng.choice(locks[1:]),
            **{f"own {n}": rng.choice([Limit(1000), Limit(100_000, 3600)]) for n in range(3)},
        }
        self.backlogs = {f"shared {n}": self._stack(["shared", f"own {n}"], most_cost=2) for n in range(3)}
        self.backlogs |= {key: {key: 1} for key in ("left", "right")}
        self.parked = {group: set() for group in self.backlogs}
        app.state.model = self

    def _stack(self, keys, most_cost=1000):
        most = {key: min(self.limits[key].most, most_cost) for key in ("shared", "short") if self.has_costs}
        return {key: self.rng.randint(1, most.get(key, 1)) for key in self.rng.sample(keys, len(keys))}

    def _options(self, tenant):
        return {"queue": self.rng.choice(QUEUES)} | ({"tenant": tenant} if self.has_tenants else {})

    async def run(self):
        """Raises `Violation` if a rule is broken."""
        app = self.app
        async with app.worker(["north"], 12, shutdown_grace=0), app.worker(["south"], 12, shutdown_grace=0):
            await Scripted("squatter", 0, {"squatted": 1}, 0, []).dispatch(queue="north")
            await eventually(lambda: self.runs)
            await self._park_backlogs()
            churn = asyncio.create_task(self._come_and_go(random.Random(self.rng.random())))
            try:
                await self._judge_turns()
                await self._judge_visitors()
                await self._judge_turns()
            finally:
                self.is_over.set()
                await churn
        self._judge_limits()

    async def _park_backlogs(self):
        for group, stack in self.backlogs.items():
            jobs = [Scripted(group, n, stack, self.rng.uniform(0.002, 0.02), []) for n in range(BACKLOG)]
            await self.app.dispatch_many(jobs, **self._options(group))
        async with self.app.worker(concurrency=500):
            await all_claimed(self.app)
        in_lines = "SELECT payload ->> 'group', payload ->> 'number' FROM queuety.jobs WHERE status = 'waiting'"
        for group, number in await sql(self.app, in_lines):
            self.parked[group].add(int(number))

    async def _come_and_go(self, rng):
        while not self.is_over.is_set():
            async with self.app.worker(rng.choice([["north"], ["south"], None]), rng.choice([1, 3, 10])):
                await asyncio.sleep(rng.uniform(0.1, 0.4))

    async def _watch_until(self, is_done):
        """All this while, every backlog has to keep moving, and none may run out."""
        began = time.monotonic()
        while not await is_done():
            self._judge_limits()
            latest = {run.job.group: run.start for run in self.runs}
            started = Counter(group for group, _ in self.calls)
            for group in self.backlogs:
                if time.monotonic() > max(latest.get(group, 0), began) + self.patience:
                    raise Violation(f"rule 2: the backlog '{group}' stands still")
                if started[group] == BACKLOG:
                    raise Violation(f"rule 3: all of '{group}' went ahead of {await self._waiting_visitors()}")
            await asyncio.sleep(0.1)

    async def _judge_turns(self):
        """Tenants share by cost. Without tenants, backlogs only take turns, and one whose worker is full loses some."""
        first = len(self.runs)

        async def has_enough():
            return sum(run.job.group.startswith("shared") for run in self.runs[first:]) >= 90

        await self._watch_until(has_enough)
        starts = Counter(run.job.group for run in self.runs[first:])
        counts = [starts[f"shared {n}"] for n in range(3)]
        costs = [count * self.backlogs[f"shared {n}"]["shared"] for n, count in enumerate(counts)]
        if min(costs) < (0.5 * max(costs) if self.has_tenants else 0.15 * max(counts)):
            raise Violation(f"rule 4: the backlogs started {counts} jobs at their shared limit, which cost {costs}")
        self._judge_ages()

    def _judge_ages(self):
        """Workers race until they have parked their claims, so only jobs that were seen in a line are judged."""
        waiting = {group: set(numbers) for group, numbers in self.parked.items()}
        for job in (run.job for run in self.runs):
            if job.number in waiting.get(job.group, ()):
                overtaken = len(waiting[job.group].intersection(range(job.number)))
                if overtaken > MAX_OVERTAKEN:
                    raise Violation(f"rule 4: job {job.number} of '{job.group}' went ahead of {overtaken} older ones")
                waiting[job.group].remove(job.number)

    def _visitors(self):
        rng, keys = self.rng, ["shared", "left", "right", "short", "skipping", "custom", *OTHER_LAYERS]
        stacks = [self._stack(list(dict.fromkeys(rng.sample(keys, rng.randint(1, 5))))) for _ in range(8)]
        stacks = rng.choices(stacks, k=16)
        stacks += [self._stack(["left", "right"]), {"shared": self.limits["shared"].most if self.has_costs else 1}]
        for number, stack in enumerate(stacks):
            script = rng.choices(["defer", "fail", "fatal"], k=rng.choice([0, 0, 1, 2]))
            yield Visitor("visitor", number, stack, rng.random() / 200, script)

    def _stranded(self):
        """These need a busy gate, and one that stays shut. All but two wait for good, and must be in nobody's way."""
        for number, shut in enumerate(["hourly", "hourly", "squatted"] * 3):
            keys = [["shared", "left", "right"][number // 3], *["custom"] * (number % 2), shut]
            yield Visitor("stranded", number, dict.fromkeys(keys[:: self.rng.choice([1, 1, -1])], 1), 0, [])

    async def _waiting_visitors(self):
        waiting = "SELECT id, reason FROM queuety.jobs WHERE payload ->> 'group' = 'visitor' AND finished_at IS NULL"
        return [tuple(row) for row in await sql(self.app, waiting)]

    async def _judge_visitors(self):
        tenants = [*self.backlogs, "other"]
        for job in self._stranded():
            await self.app.dispatch_many([job] * 3, **self._options(self.rng.choice(tenants)))
        refs = {(await job.dispatch(**self._options(self.rng.choice(tenants)))): job for job in self._visitors()}
        cancelled = {ref for ref in self.rng.sample(list(refs)[:-2], 2) if await ref.cancel()}

        async def all_have_ended():
            live = await sql(self.app, "SELECT FROM queuety.live WHERE id = ANY ($1)", [ref.id for ref in refs])
            return not live and sum(self._uses("hourly").values()) >= 2

        await self._watch_until(all_have_ended)
        for ref, job in refs.items():
            info = await ref.info()
            excused = ["cancelled"] * (ref in cancelled) + ["skipped"] * ("skipping" in job.stack)
            ending = info.status, info.attempts, self.calls["visitor", job.number]
            assert info.status in excused or ending == job.predict(), job

    def _uses(self, key):
        """How the use of a limit changes at each moment."""
        changes, window = Counter(), self.limits[key].window
        for run in self.runs:
            if key in run.job.stack:
                changes[run.start] += run.job.stack[key]
                if not window or window < 3600:
                    changes[run.start + window if window else run.end] -= run.job.stack[key]
        return changes

    def _judge_limits(self):
        for key, limit in self.limits.items():
            in_use = 0
            for _, change in sorted(self._uses(key).items()):
                if (in_use := in_use + change) > limit.most:
                    raise Violation(f"rule 1: {in_use} of '{key}' was in use, which is {limit}")
