"""The seeded mix of jobs, and their dispatch."""

import asyncio
import itertools
import math
import random
import time
from functools import partial

from queuety_async import DispatchError

from .dispatches import BatchDispatch, ChainDispatch, Dispatch, TransactionDispatch
from .jobs import Doomed, Guard, Overrunning, Slow, Sprinter, Work

HEADROOM = 1.4  # Of a rate limit over its arrivals: bursts fill it, and yet its line clears after an outage.
PER_KEY = 6  # Arrivals a second at one lock.
ORDER_KEYS = 100
CALLER_EVERY = 6  # One in this many jobs that wait at gates does so in its handler, as a caller of acquire().
SPRINT = 500  # So many very short jobs at once make a worker take advances, hand locks over and use two connections.
SPRINTS_SHARE = 0.2
PADDINGS = [0] * 98 + [3000, 20_000]  # Over 1,800 bytes a payload is stored apart, and over 8,000 it is read apart.
TENANTS = [None, None, "large", "large", "large", *(f"small {n}" for n in range(5))]


class Mix:
    """Limits and the numbers of keys are in proportion to `rate`, so a run of any size contends alike."""

    def __init__(self, seed, rate):
        self._random = random.Random(f"mix {seed}")
        self._pace = rate
        self._rate = rate * (1 - SPRINTS_SHARE)
        self._sprinted = 0
        self._numbers = itertools.count()
        self.sent = []
        # A recipe takes its share of all jobs, and the job's number.
        self._shares = {
            self._plain: 0.55,
            self._own_locks: 0.12,
            self._rate_limited: 0.12,
            self._per_tenant: 0.04,
            self._concurrency_limited: 0.03,
            self._contended_lock: 0.05,
            self._throttled: 0.04,
            self._everything: 0.02,
            self._crossed_limits: 0.01,
            self._overrunning: 0.004,
            self._hopeless: 0.006,
            self._slow: 15 / max(rate, 500),
        }
        self._recipes, self._weights = list(self._shares), list(itertools.accumulate(self._shares.values()))

    async def dispatch(self, app, total):
        """Keep to the rate until `total` jobs are acknowledged. Those that were not are replaced, not repeated."""
        began, acknowledged = time.monotonic(), 0
        while acknowledged < total:
            await asyncio.sleep(began + acknowledged / self._pace - time.monotonic())
            if self._sprinted + SPRINT / 2 < SPRINTS_SHARE * acknowledged:
                burst = [self._sprint(min(total - acknowledged, SPRINT))]
            else:
                burst = self._burst(min(total - acknowledged, self._random.randint(1, math.ceil(self._rate / 5))))
            self.sent += burst
            await asyncio.gather(*(self._send(app, dispatch) for dispatch in burst))
            acknowledged += sum(len(dispatch.jobs) for dispatch in burst if dispatch.fate == "acknowledged")

    async def _send(self, app, dispatch):
        dispatch.began = time.time()
        try:
            await dispatch.send(app)
            dispatch.fate = "acknowledged"
        except DispatchError as error:
            dispatch.fate = "unknown" if error.may_have_committed else "refused"
        dispatch.ended = time.time()

    def _burst(self, size):
        pick, burst = self._random.choice, []
        keys = self._random.sample(range(ORDER_KEYS), 3)  # With so few in a burst, dispatches race for each.
        while size > 0:
            options = {"queue": pick("abc"), "priority": pick([0, 0, 0, 1]), "delay": pick([0] * 9 + [0.5])}
            options["tenant"] = pick(TENANTS)
            make, most = pick(
                [(self._jobs, 1)] * 8
                + [(self._jobs, 20), (self._jobs, 200), (self._chain, 6), (self._batch, 20)]
                + [(partial(self._in_order, pick(keys)), 3)] * 8
            )
            burst.append(make(min(size, most), options))
            size -= len(burst[-1].jobs)
        return burst

    def _sprint(self, size):
        """They take turns to be on roomy rate limits, in runs under one lock, both, and plain."""
        turn, jobs = self._sprinted // SPRINT % 4, []
        self._sprinted += SPRINT
        kind = self._random.choice(["overlap", "unique", "concurrency"])
        for n in itertools.islice(self._numbers, size):
            rate, lock = Guard("rate", f"roomy {n % 5}", 5000, 1), Guard(kind, f"run {n // 40}")
            jobs.append(Sprinter(n, [(rate,), (lock,), (rate, lock), ()][turn]))
        return Dispatch(jobs, {"queue": self._random.choice("abc"), "priority": 2})

    def _jobs(self, size, options):
        return Dispatch([self._job() for _ in range(size)], options)

    def _in_order(self, key, size, options):
        """Jobs of any kind, of which more than usual fail or defer. Half of the dispatches are in transactions."""
        jobs = [self._job() for _ in range(size)]
        for job in jobs:
            if job.ending == "completed":
                job.first = job.first or self._random.choice(["", "", "", "fail", "defer"])
        options |= {"in_order": f"order {key}", "block_on_burial": False}
        if self._random.random() < 0.5:
            return Dispatch(jobs, options)
        open_for, commits = self._random.uniform(0, 0.03), self._random.random() < 0.9
        return TransactionDispatch(jobs, options, open_for=open_for, commits=commits)

    def _chain(self, size, options):
        """One in five is cut short by a job that skips itself."""
        jobs = [self._sure_job() for _ in range(size)]
        if self._random.random() < 0.2:
            for place, job in enumerate(jobs[self._random.randrange(size) :]):
                job.ending = "cancelled" if place else "skipped"
        return ChainDispatch(jobs, options)

    def _batch(self, size, options):
        """One in three has a job that is buried."""
        jobs = [self._sure_job() for _ in range(size)]
        if self._random.random() < 1 / 3:
            jobs[self._random.randrange(size)] = Doomed(next(self._numbers), ending="buried")
        callbacks = {name: self._sure_job() for name in ("then", "catch", "finally_")}
        return BatchDispatch(jobs, options, callbacks=callbacks, allow_failures=self._random.random() < 0.5)

    def _job(self):
        (recipe,) = self._random.choices(self._recipes, cum_weights=self._weights)
        return recipe(self._shares[recipe], next(self._numbers))

    def _sure_job(self):
        """Any job that is bound to complete."""
        while (job := self._job()).ending != "completed" or job.may_be_skipped:
            pass
        return job

    def _work(self, n, *guards, seconds=0.01):
        first = self._random.choice([""] * 48 + ["fail", "defer"])
        can_call = bool(guards) and all(guard.wait and guard.kind not in ("timeout", "bury") for guard in guards)
        is_caller = can_call and n % CALLER_EVERY == 0
        padding = "x" * self._random.choice(PADDINGS)
        return Work(n, guards, round(self._random.uniform(0, seconds), 3), first, is_caller=is_caller, padding=padding)

    def _key(self, name, share, per_key=PER_KEY):
        return f"{name} {self._random.randrange(math.ceil(share * self._rate / per_key))}"

    def _limit(self, key, share, window):
        return Guard("rate", key, math.ceil(share * self._rate * window * HEADROOM), window)

    def _plain(self, _share, n):
        return self._work(n, seconds=0)

    def _own_locks(self, _share, n):
        """Nothing but an earlier run of the same job can hold these, so it must never be skipped."""
        return self._work(n, Guard(self._random.choice(["unique", "overlap"]), f"own {n}", wait=False), seconds=0.05)

    def _rate_limited(self, share, n):
        window = self._random.choice([0.1, 0.5, 1])
        return self._work(n, self._limit(f"every {window}", share / 3, window))

    def _per_tenant(self, share, n):
        tenant = self._random.randrange(4)
        limits = [self._limit("tenants", share, 0.5), self._limit(f"tenant {tenant}", share / 3, 0.25)]
        return self._work(n, *(limits if tenant % 2 else reversed(limits)))

    def _concurrency_limited(self, share, n):
        return self._work(n, Guard("concurrency", self._key("pool", share, 3 * PER_KEY), 3), seconds=0.05)

    def _contended_lock(self, share, n):
        kind, wait = self._random.choice(["unique", "overlap"]), self._random.random() < 0.6
        return self._work(n, Guard(kind, self._key("shared", share / 2), wait=wait), seconds=0.03)

    def _throttled(self, share, n):
        job = self._work(n, Guard("throttle", self._key("flaky", share, 50), 3, 0.1))
        job.first = "fail" if self._random.random() < 0.1 else ""
        return job

    def _everything(self, share, n):
        key = self._key("everything", share)
        guards = [Guard(kind, key) for kind in ("timeout", "bury", "unique", "overlap", "concurrency")]
        return self._work(n, *guards, Guard("throttle", "everything", 5, 0.1), self._limit("everything", share, 0.5))

    def _crossed_limits(self, share, n):
        """One or two of three locks, in either order."""
        key, sides = self._key("crossed", share), self._random.sample("xyz", self._random.randint(1, 2))
        return self._work(n, *(Guard("concurrency", f"{key} {side}") for side in sides))

    def _overrunning(self, share, n):
        key = self._key("overrunning", share, 1)
        timeout, lock, expiring = Guard("timeout", seconds=0.2), Guard("unique", key), Guard("overlap", key, 1, 0.2)
        return Overrunning(n, self._random.choice([(timeout, lock), (lock, timeout), (expiring,)]), first="hang")

    def _hopeless(self, _share, n):
        return self._random.choice(
            [Doomed(n, ending="buried"), Work(n, (Guard("bury"),), ending="buried"), Work(n, ending="skipped")]
        )

    def _slow(self, _share, n):
        kind = self._random.choice(["timeout", "timeout", "unique", "overlap"])
        return Slow(n, (Guard(kind, f"own {n}", wait=False),), round(self._random.uniform(1.5, 3), 3))
